#include "stretto/strategies/sharding/residency.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace stretto::detail::inline strategies {
namespace {

constexpr double mebibyte = 1 << 20;
/// For what happens between steps, such as a snapshot or a save.
constexpr double reserve_bytes = 16 * mebibyte;
/// For the gaps between the extra tensors.
constexpr double slack = 1.05;
/// The share of the hidden one of compute and communication that a step still pays for.
constexpr double interference = 0.1;

double sent_bytes(const UnitCosts& unit, Residency choice) {
  const double gathers = choice.keeps_weights ? std::min(unit.calls, 1.) : 2 * unit.calls;
  const double reductions = choice.defers_reduction ? std::min(unit.passes, 1.) : unit.passes;
  return (gathers * unit.gathered_bytes) + (reductions * unit.reduced_bytes);
}

double step_seconds(double compute, double communication) {
  return std::max(compute, communication) + (interference * std::min(compute, communication));
}

/// Turns one field of a unit's residency from its leanest value to its fastest.
struct Upgrade {
  bool* field;
  double bytes;
  double saved_compute = 0;
  double saved_communication = 0;
};

}  // namespace

ExtraBytes extra_bytes(const Workload& units, const Residencies& choices) {
  ExtraBytes extra;
  for (std::size_t index = 0; index < units.size(); ++index) {
    if (choices[index].keeps_weights) extra.weights += units[index].weight_bytes;
    if (choices[index].defers_reduction) extra.gradients += units[index].gradient_bytes;
    if (!choices[index].recomputes) extra.activations += units[index].activation_bytes;
  }
  const auto freed = [&](double UnitCosts::* shared, bool Residency::* has_own) {
    double largest = 0;
    double users = 0;
    for (std::size_t index = 0; index < units.size(); ++index) {
      if (units[index].*shared == 0) continue;
      if (!(choices[index].*has_own)) return 0.;
      largest = std::max(largest, units[index].*shared);
      ++users;
    }
    return std::min(users, 2.) * largest;
  };
  extra.buffers -= freed(&UnitCosts::shared_weight_bytes, &Residency::keeps_weights) +
                   freed(&UnitCosts::shared_gradient_bytes, &Residency::defers_reduction);
  return extra;
}

double sent_bytes(const Workload& units, const Residencies& choices) {
  double bytes = 0;
  for (std::size_t index = 0; index < units.size(); ++index) {
    bytes += sent_bytes(units[index], choices[index]);
  }
  return bytes;
}

double room_within(double budget_bytes, double base_bytes) {
  return (budget_bytes - base_bytes - reserve_bytes) / slack;
}

std::string least_budget(double base_bytes) {
  constexpr double between_runs = 1.03;
  return fmt::format("{:.0f}MiB",
                     std::ceil((base_bytes + reserve_bytes) * between_runs / mebibyte));
}

Residencies leanest(const Workload& units) {
  Residencies choices;
  for (const UnitCosts& unit : units) choices.push_back({.recomputes = unit.activation_bytes > 0});
  return choices;
}

Residencies fastest(const Workload& units) {
  Residencies choices;
  for (const UnitCosts& unit : units) {
    choices.push_back({.keeps_weights = unit.weight_bytes > 0 && unit.calls > 0,
                       .defers_reduction = unit.gradient_bytes > 0 && unit.passes > 1});
  }
  return choices;
}

// Greedy: of the upgrades that still fit, it takes the one that saves most time for its bytes.
Residencies choose_residencies(const Workload& units, double room_bytes, double link_speed,
                               const Residencies& earlier) {
  Residencies choices = leanest(units);
  Residencies best = fastest(units);
  Residencies bound = choices;
  for (std::size_t index = 0; index < earlier.size(); ++index) {
    bound[index].defers_reduction = earlier[index].defers_reduction;
  }
  const bool is_bound = !earlier.empty() && extra_bytes(units, bound).total() <= room_bytes;
  for (std::size_t index = 0; index < units.size() && is_bound; ++index) {
    choices[index].defers_reduction = best[index].defers_reduction = bound[index].defers_reduction;
  }
  if (extra_bytes(units, best).total() <= room_bytes) return best;

  std::vector<Upgrade> upgrades;
  double compute = 0;
  for (std::size_t index = units.size(); index-- > 0;) {
    const UnitCosts& unit = units[index];
    Residency& choice = choices[index];
    const auto saved_by = [&](Residency better) {
      return (sent_bytes(unit, {}) - sent_bytes(unit, better)) / link_speed;
    };
    if (choice.recomputes) {
      upgrades.push_back({&choice.recomputes, unit.activation_bytes, unit.forward_seconds});
    }
    if (best[index].keeps_weights) {
      upgrades.push_back(
          {&choice.keeps_weights, unit.weight_bytes, 0, saved_by({.keeps_weights = true})});
    }
    if (!is_bound && best[index].defers_reduction) {
      upgrades.push_back(
          {&choice.defers_reduction, unit.gradient_bytes, 0, saved_by({.defers_reduction = true})});
    }
    // Backward takes twice as long as forward.
    compute += (choice.recomputes ? 4 : 3) * unit.forward_seconds;
  }

  room_bytes -= extra_bytes(units, choices).total();
  double communication = sent_bytes(units, choices) / link_speed;
  const auto worth = [&](const Upgrade& each) {
    const double after =
        step_seconds(compute - each.saved_compute, communication - each.saved_communication);
    return (step_seconds(compute, communication) - after) / each.bytes;
  };
  while (true) {
    std::erase_if(upgrades, [&](const Upgrade& each) { return each.bytes > room_bytes; });
    if (upgrades.empty()) return choices;
    const auto taken = std::ranges::max_element(upgrades, {}, worth);
    *taken->field = !*taken->field;
    room_bytes -= taken->bytes;
    compute -= taken->saved_compute;
    communication -= taken->saved_communication;
    upgrades.erase(taken);
  }
}

std::string describe(const Workload& units, const Residencies& choices) {
  const auto share = [&](bool Residency::* field, double UnitCosts::* bytes) {
    return fmt::format("{} of {}", std::ranges::count(choices, true, field),
                       std::ranges::count_if(units, [&](auto& unit) { return unit.*bytes > 0; }));
  };
  return fmt::format(
      "{} units stay gathered, {} reduce after the last microbatch, {} are recomputed",
      share(&Residency::keeps_weights, &UnitCosts::weight_bytes),
      share(&Residency::defers_reduction, &UnitCosts::gradient_bytes),
      share(&Residency::recomputes, &UnitCosts::activation_bytes));
}

}  // namespace stretto::detail::inline strategies
