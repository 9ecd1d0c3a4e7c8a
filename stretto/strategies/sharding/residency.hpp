// What spare memory can buy for each unit, and the choice that makes a step shortest. The engine
// fills in the costs by measuring, and `stretto plan` from a model's outline. Pure functions.
//
// Memory is counted from the leanest choice, which is fsdp with every unit recomputed.
#pragma once

#include <string>
#include <vector>

namespace stretto::detail::inline strategies {

struct Residency {
  /// They are gathered once a step, and not for each forward and backward.
  bool keeps_weights = false;
  /// The whole gradient stays until the step's last pass, and is reduced once.
  bool defers_reduction = false;
  bool recomputes = false;

  bool operator==(const Residency&) const = default;
};

using Residencies = std::vector<Residency>;

/// One rank's. A size is 0 where there is nothing to choose.
struct UnitCosts {
  /// Whole, as they are held.
  double weight_bytes = 0;
  double gradient_bytes = 0;
  /// What it needs of the two buffers that units take turns in, which go once no unit does.
  double shared_weight_bytes = 0;
  double shared_gradient_bytes = 0;
  /// What recomputing saves at the peak of a step.
  double activation_bytes = 0;
  /// What one gather and one reduction send.
  double gathered_bytes = 0;
  double reduced_bytes = 0;
  /// These three are of a whole step.
  double calls = 0;
  double passes = 0;
  double forward_seconds = 0;
};

struct ExtraBytes {
  double weights = 0;
  double gradients = 0;
  double activations = 0;
  /// Never above 0.
  double buffers = 0;

  double total() const { return weights + gradients + activations + buffers; }
};

using Workload = std::vector<UnitCosts>;

ExtraBytes extra_bytes(const Workload& units, const Residencies& choices);
/// Within the shard group, in a step.
double sent_bytes(const Workload& units, const Residencies& choices);

/// What a budget leaves for extra bytes, if the leanest choice peaks at `base_bytes`. It is
/// negative if nothing fits.
double room_within(double budget_bytes, double base_bytes);
/// A budget that the leanest choice fits in another run too, as users would type it.
std::string least_budget(double base_bytes);

Residencies leanest(const Workload& units);
/// Takes all that makes a step any shorter.
Residencies fastest(const Workload& units);
/// `link_speed` is in bytes a second. If `earlier` is given and its deferrals fit, exactly those
/// are taken, since they decide the order of sums.
Residencies choose_residencies(const Workload& units, double room_bytes, double link_speed,
                               const Residencies& earlier = {});

/// As in "6 of 9 units stay gathered, 10 of 10 reduce once a step, 0 of 10 are recomputed".
std::string describe(const Workload& units, const Residencies& choices);

}  // namespace stretto::detail::inline strategies
