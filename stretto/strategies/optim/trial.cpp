#include "stretto/strategies/optim/trial.hpp"

#include <ATen/ATen.h>
#include <torch/optim.h>

namespace stretto::detail::inline strategies {
namespace {

using TensorVector = std::vector<at::Tensor>;
using Cut = std::function<TensorVector(const at::Tensor& flat)>;

constexpr std::int64_t elements = 56;
// A threshold on a norm lies between some two of these.
constexpr std::array gradient_scales{1., 1e6, 1e-6, 1.};

TensorVector as_matrix_and_vector(const at::Tensor& flat) {
  return {flat.narrow(0, 0, 48).view({6, 8}), flat.narrow(0, 48, 8)};
}

at::Tensor wave(double frequency, const at::TensorOptions& options) {
  return at::arange(elements, options).mul(frequency).add(1).sin();
}

/// Steps the parts that `cut` makes of `values`. With `restarts`, each step has a new optimizer.
/// Returns whether the optimizer has kept no state for the parts.
bool step_through(const TorchOptimizer& settings, const at::Tensor& values, const Cut& cut,
                  bool restarts, TrialResult& result) {
  const TensorVector parts = cut(values);
  torch::optim::Optimizer* optimizer = nullptr;
  double frequency = 1;
  for (const double scale : gradient_scales) {
    if (!optimizer || restarts) {
      optimizer = result.made.emplace_back(settings.make(parts, settings.weight_decay)).get();
    }
    // A warm-up may have the rate at 0.
    for (auto& group : optimizer->param_groups()) group.options().set_lr(1e-2);
    const TensorVector gradients = cut(wave(++frequency, values.options()) * scale);
    for (std::size_t index = 0; index < parts.size(); ++index) {
      parts[index].mutable_grad() = gradients[index];
    }
    optimizer->step();
  }
  return optimizer->state().empty();
}

}  // namespace

bool is_known(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  const std::type_info& type = typeid(optimizer);
  return type == typeid(optim::Adam) || type == typeid(optim::AdamW) ||
         type == typeid(optim::Adagrad) || type == typeid(optim::RMSprop) ||
         type == typeid(optim::SGD);
}

TrialResult try_out(const TorchOptimizer& optimizer, const at::TensorOptions& options) {
  const at::NoGradGuard no_grad;
  const at::Tensor whole = wave(1, options.dtype(at::kDouble));
  const at::Tensor restarted = whole.clone();
  const at::Tensor in_pieces = whole.clone();
  TrialResult result;
  const bool keeps_nothing = step_through(optimizer, whole, as_matrix_and_vector, false, result);
  step_through(optimizer, restarted, as_matrix_and_vector, true, result);
  result.is_stateless = keeps_nothing && whole.equal(restarted);
  try {
    for (const int part : {0, 1}) {
      const auto cut = [part](const at::Tensor& flat) {
        return TensorVector{part == 0 ? flat.slice(0, 0, 19) : flat.slice(0, 19)};
      };
      step_through(optimizer, in_pieces, cut, false, result);
    }
    result.is_elementwise = whole.allclose(in_pieces, /*rtol=*/1e-12, /*atol=*/1e-12);
  } catch (const c10::Error&) {
    result.is_elementwise = false;
  }
  return result;
}

}  // namespace stretto::detail::inline strategies
