// The faults that `--fault` injects, and the points of a rank's program at which they fire.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline launch {

/// Each is reached with the number of a step, but `message` with a count of one actor's messages.
enum class FaultPoint {
  step,
  forward,
  backward,
  gather,
  reduction,
  checkpoint,
  snapshot,
  recovery,
  message,
  /// A pass of Engine::run under reproducible sums, and one whose gradient is compared.
  pass,
  compared_pass
};

/// The effects of a fault that the code at the fault point must bring about itself.
struct FaultEffects {
  bool nan_gradient = false;
  bool disk_full = false;
  bool flipped_bit = false;
};

enum class FaultKind {
  kill,
  freeze,
  exception,
  slow,
  nan,
  lose_host,
  cut_link,
  fill_disk,
  flip,
  delay,
  slow_link,
  partition
};

/// One rank, or every rank of a host.
struct FaultTarget {
  std::optional<Rank> rank;
  std::string host;
};

struct Fault {
  /// As the user wrote it.
  std::string spec;
  FaultKind kind = FaultKind::kill;
  /// On a host, the first rank to reach the point fires it.
  FaultTarget target;
  /// The other end of the links that it impairs. Without one, those to every other rank.
  std::optional<FaultTarget> peer;
  FaultPoint point = FaultPoint::step;
  std::string actor;
  std::int64_t step = 1;
  Duration delay = std::chrono::seconds(1);
  /// For `slow` and `flip`: how many steps in a row have it.
  std::int64_t steps = 1;
  /// Set if a number was drawn from a range.
  std::optional<std::uint64_t> seed;

  bool impairs_links() const { return kind >= FaultKind::delay; }
  /// Not every step has a save or a gather, so a fault inside one fires in the first from its step
  /// on.
  bool is_due(FaultPoint reached, std::int64_t at) const {
    const bool is_in_each_step = point == FaultPoint::step || point == FaultPoint::pass;
    return reached == point && at >= step && (!is_in_each_step || at - step < steps);
  }
};

/// For each fault that has fired, by its index, the node that fired it.
using FiredFaults = std::map<std::uint32_t, Rank>;

constexpr std::size_t max_faults = 4096;
/// Holds the seed from which faults draw their numbers, and tests their histories.
constexpr const char* seed_variable = "STRETTO_SEED";

}  // namespace stretto::detail::inline launch
