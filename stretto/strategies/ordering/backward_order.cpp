#include "stretto/strategies/ordering/backward_order.hpp"

#include <algorithm>
#include <map>
#include <ranges>

namespace stretto::detail::inline strategies {

std::vector<BackwardOp> plan_backward_order(const ParameterTable& table,
                                            const std::vector<UnitCall>& calls) {
  std::vector<BackwardOp> order;
  std::map<Index, std::uint64_t> first_use{{root_unit, 0}};
  for (const UnitCall& call : calls) {
    order.push_back({ops::Unshard{call.unit, Phase::backward}, call.ended});
    order.push_back({ops::Reshard{call.unit}, call.began});
    auto& first = first_use.try_emplace(call.unit, call.began).first->second;
    first = std::min(first, call.began);
  }
  // A rank may have several stages, and a tied weight need not be in this one.
  auto is_due = [&](const FlatParameter& flat) {
    return flat.trainable &&
           (flat.tied_units.empty() || std::ranges::any_of(flat.tied_units, [&](Index unit) {
              return first_use.contains(unit);
            }));
  };
  for (const auto& [unit, time] : first_use) {
    for (const Index flat : table.units[unit].flats | std::views::reverse) {
      if (is_due(table.flats[flat])) order.push_back({ops::ReduceGrad{flat}, time});
    }
  }
  std::ranges::stable_sort(order, std::greater{}, &BackwardOp::time);
  return order;
}

}  // namespace stretto::detail::inline strategies
