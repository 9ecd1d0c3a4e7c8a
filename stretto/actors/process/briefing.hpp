// What an agent reads on its standard input. The input then stays open, and its end dismisses the
// agent, so that holds through ssh, srun or a container alike.
#pragma once

#include <string>
#include <vector>

#include "stretto/actors/process/ticket.hpp"

namespace stretto::detail {

struct Briefing {
  /// It lacks the hub's address.
  Ticket ticket;
  /// Where the hub may be found, the best first.
  std::vector<std::string> hub_addresses;
};

/// With no more than this many, a briefing fits any pipe, so that writing it never waits.
constexpr std::size_t max_hub_addresses = 64;

void write_briefing(int descriptor, const Briefing& briefing);
/// Throws UsageError if something else is there.
Briefing read_briefing(int descriptor);

}  // namespace stretto::detail
