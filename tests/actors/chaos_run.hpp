// One simulated job under random faults. The seed alone picks the hosts, the program, the faults
// and their instants, and the order of all messages.
#pragma once

#include <optional>
#include <string>

#include "tests/actors/played_host.hpp"

namespace stretto::detail {

/// Ways for a test to put a bug between the job and its parts.
struct Tampering {
  std::function<std::shared_ptr<HeapRegions>()> regions = [] {
    return std::make_shared<HeapRegions>();
  };
  std::function<std::shared_ptr<Snapshots>(std::shared_ptr<Snapshots>)> snapshots;
};

struct ChaosResult {
  /// The first promise that the job broke.
  std::optional<std::string> offence;
  /// Each fault, restart and report, with its time.
  std::string history;
  int status = 0;
  /// Generations that went on from a snapshot: in all, without one of its hosts, on fewer ranks.
  int recoveries = 0;
  int recoveries_from_copies = 0;
  int recoveries_on_fewer = 0;
  int resizes = 0;
  int takeovers = 0;
};

/// A detached job is elastic too, and its coordinator is struck like the rest.
ChaosResult run_chaos(std::uint64_t seed, bool is_detached, const Tampering& tampering = {});

}  // namespace stretto::detail
