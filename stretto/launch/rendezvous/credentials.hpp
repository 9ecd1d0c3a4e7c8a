// The credentials that a process needs to reach its coordinator. They hold the job's secret, so
// they never travel in an argument or a variable: an agent reads them from its standard input, and
// a rank from a file that exists only in its agent's memory.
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

/// Writes them to a file in memory that has no name, and rewinds it.
Descriptor store_credentials(const Credentials& credentials);
Credentials read_credentials(int descriptor);
/// Gives nothing unless an agent started this process.
std::optional<Credentials> inherited_credentials();

}  // namespace stretto::detail::inline launch
