#include "stretto/tensors/metrics.hpp"

#include <ranges>

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include "stretto/tensors/rank_context.hpp"

namespace stretto {

Metrics PendingMetrics::wait() {
  const auto* next = sums_.wait().const_data_ptr<double>();
  for (double& value : metrics_ | std::views::values) value = *next++;
  return metrics_;
}

PendingMetrics sum_metrics_async(const World& world, Metrics own) {
  const auto& rank_context = detail::WorldAccess::rank_context(world);
  at::Tensor values = at::empty({std::ssize(own)}, at::kDouble);
  std::ranges::copy(own | std::views::values, values.data_ptr<double>());
  // The label is part of the call's signature, so the names are compared at no further cost.
  const Future<Buffer> call =
      rank_context->submit([group = detail::Group{detail::WorldAccess::members(world)},
                            buffer = rank_context->to_buffer(values),
                            label = fmt::format("metrics {}", own | std::views::keys)](
                               detail::Collectives& collectives) {
        return collectives.all_reduce(group, buffer, detail::DType::float64, Reduction::sum,
                                      {.label = label});
      });
  return {std::move(own), Pending([rank_context, call, values] {
            rank_context->wait(call);
            return values;
          })};
}

Metrics sum_metrics(const World& world, Metrics own) {
  return sum_metrics_async(world, std::move(own)).wait();
}

}  // namespace stretto
