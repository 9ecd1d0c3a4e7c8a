#include "stretto/strategies/sync_batch_norm.hpp"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/loop/embedder.hpp"

namespace stretto {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct SumContext : torch::CustomClassHolder {
  SumContext(std::weak_ptr<detail::EngineInterface> engine, std::size_t stats_module)
      : engine(std::move(engine)), stats_module(stats_module) {}

  std::weak_ptr<detail::EngineInterface> engine;
  std::size_t stats_module;
};

/// Every rank's loss depends on the total, so the gradient of a term is a sum over the ranks too.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& values,
                            const c10::intrusive_ptr<SumContext>& sum) {
    const auto engine = sum->engine.lock();
    if (!engine) throw UsageError("backward reached a SyncBatchNorm whose engine is gone");
    context->saved_data["sum"] = c10::IValue::make_capsule(sum);
    return detail::under_autograd([&] { return engine->sum(sum->stats_module, values); });
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto sum =
        c10::static_intrusive_pointer_cast<SumContext>(context->saved_data["sum"].toCapsule());
    return {apply(gradients.front(), sum), at::Tensor()};
  }
};

/// Computed from a vector of the count of values, each channel's sum, and each channel's sum of
/// squares.
struct Statistics {
  explicit Statistics(const at::Tensor& totals) : count(totals[0].detach()) {
    const at::Tensor moments = totals.slice(0, 1).view({2, -1}) / count.clamp_min(1);
    mean = moments[0];
    variance = (moments[1] - mean.square()).clamp_min(0);
  }

  at::Tensor count;
  at::Tensor mean;
  at::Tensor variance;
};

}  // namespace

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  if (engine_.expired() || !is_training()) return BatchNormImplBase::forward(input);
  _check_input_dim(input);
  std::vector<std::int64_t> others{0};
  for (std::int64_t dimension = 2; dimension < input.dim(); ++dimension)
    others.push_back(dimension);
  std::vector<std::int64_t> by_channel(input.dim(), 1);
  by_channel[1] = input.size(1);
  const std::int64_t count = input.numel() / input.size(1);

  // Measured from this rank's own mean, the sums lose no digits before they are in fp64.
  const at::ScalarType type = at::promote_types(input.scalar_type(), at::kFloat);
  const at::Tensor own_mean =
      input.detach().sum(others, /*keepdim=*/true, type) / std::max<std::int64_t>(count, 1);
  const at::Tensor centred = input - own_mean;
  const at::Tensor origin = own_mean.flatten().to(at::kDouble);
  const at::Tensor first = centred.sum(others).to(at::kDouble);
  const at::Tensor second = centred.square().sum(others).to(at::kDouble);
  const at::Tensor own = at::cat({at::full({1}, count, origin.options()), first + count * origin,
                                  second + origin * (2 * first + count * origin)});
  // A peer's input may need a gradient where this rank's does not.
  if (!own.requires_grad() && weight.defined()) own.set_requires_grad(weight.requires_grad());

  const Statistics all(SumOverRanks::apply(own, c10::make_intrusive<SumContext>(engine_, number_)));
  if (count == 1 && all.count.item<double>() == 1) {
    throw UsageError(
        "SyncBatchNorm got one value per channel from all ranks together, and training needs two");
  }
  at::Tensor scale = (all.variance + options.eps()).rsqrt();
  if (weight.defined()) scale = scale * weight;
  at::Tensor shift = (origin - all.mean) * scale;
  if (bias.defined()) shift = shift + bias;
  return at::addcmul(shift.to(type).view(by_channel), centred, scale.to(type).view(by_channel))
      .to(input.scalar_type());
}

void SyncBatchNormImpl::on_sum(const at::Tensor& totals) {
  if (!options.track_running_stats()) return;
  const Statistics all(totals);
  const at::Tensor batches = num_batches_tracked.variable_data().add_(1).to(at::kDouble);
  const at::Tensor momentum =
      options.momentum() ? at::full_like(batches, *options.momentum()) : batches.reciprocal();
  auto approach = [&](const at::Tensor& running, const at::Tensor& value) {
    const at::Tensor before = running.to(at::kDouble);
    running.variable_data().copy_(at::where(all.count > 1, before.lerp(value, momentum), before));
  };
  approach(running_mean, all.mean);
  approach(running_var, all.variance * all.count / (all.count - 1));
}

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  if (input.dim() >= 2 && input.size(1) == options.num_features() && input.is_floating_point()) {
    return;
  }
  throw UsageError(fmt::format("SyncBatchNorm takes floats of the shape [N, {}, ...], not {}{}",
                               options.num_features(), c10::toString(input.scalar_type()),
                               input.sizes().vec()));
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << fmt::format(
      "stretto::SyncBatchNorm({}, eps={}, momentum={}, affine={}, track_running_stats={})",
      options.num_features(), options.eps(),
      options.momentum() ? fmt::to_string(*options.momentum()) : "None", options.affine(),
      options.track_running_stats());
}

}  // namespace stretto
