// What a process needs to reach its coordinator. It holds the job's secret, so it never travels in
// an argument or a variable: an agent reads it from its standard input, and a rank from a file that
// exists only in its agent's memory.
#pragma once

#include <optional>

#include "stretto/transports/tcp/star.hpp"

namespace stretto::detail {

/// Holds the path of a rank's ticket.
constexpr const char* ticket_variable = "STRETTO_TICKET";

struct Ticket {
  Star star;
  Rank node = 0;
  Duration beat_interval{};
};

/// A file without a name, to be read from its start.
Descriptor store_ticket(const Ticket& ticket);
Ticket read_ticket(int descriptor);
/// Nothing unless an agent started this process.
std::optional<Ticket> inherited_ticket();

}  // namespace stretto::detail
