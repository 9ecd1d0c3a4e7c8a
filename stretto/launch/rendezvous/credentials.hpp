// What a process needs to reach its coordinator. It holds the job's secret, so it never travels in
// an argument or a variable: an agent reads it from its standard input, and a rank from a file that
// exists only in its agent's memory.
#pragma once

#include <optional>

#include "stretto/transports/tcp/star.hpp"

namespace stretto::detail::inline launch {

/// Holds the path of a rank's credentials.
constexpr const char* credentials_variable = "STRETTO_TICKET";

struct Credentials {
  Star star;
  Rank node = 0;
  Duration beat_interval{};
};

/// A file without a name, to be read from its start.
Descriptor store_credentials(const Credentials& credentials);
Credentials read_credentials(int descriptor);
/// Nothing unless an agent started this process.
std::optional<Credentials> inherited_credentials();

}  // namespace stretto::detail::inline launch
