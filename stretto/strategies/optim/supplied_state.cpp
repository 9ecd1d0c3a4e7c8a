#include "stretto/strategies/optim/supplied_state.hpp"

#include <torch/optim.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline strategies {
namespace {

namespace optim = torch::optim;

template <class State, class Options>
class Opened {
 public:
  Opened(optim::Optimizer& optimizer, const at::Tensor& parameter, std::int64_t steps)
      : options(static_cast<const Options&>(optimizer.param_groups().front().options())),
        parameter_(parameter) {
    auto& kept = optimizer.state()[parameter.unsafeGetTensorImpl()];
    if (!kept) kept = std::make_unique<State>();
    state = static_cast<State*>(kept.get());
    if constexpr (requires { state->step(); }) state->step(steps);
  }

  void add(const char* name, at::Tensor& tensor) {
    if (!tensor.defined()) tensor = torch::zeros_like(parameter_);
    tensors.emplace_back(name, tensor);
  }

  const Options& options;
  State* state;
  NamedTensors tensors;

 private:
  at::Tensor parameter_;
};

template <class State, class Options>
NamedTensors of_adam(Opened<State, Options> adam) {
  adam.add("exp_avg", adam.state->exp_avg());
  adam.add("exp_avg_sq", adam.state->exp_avg_sq());
  if (adam.options.amsgrad()) adam.add("max_exp_avg_sq", adam.state->max_exp_avg_sq());
  return adam.tensors;
}

}  // namespace

NamedTensors supplied_state(optim::Optimizer& optimizer, const at::Tensor& parameter,
                            std::int64_t steps) {
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::Adam)) {
    return of_adam<optim::AdamParamState, optim::AdamOptions>({optimizer, parameter, steps});
  }
  if (type == typeid(optim::AdamW)) {
    return of_adam<optim::AdamWParamState, optim::AdamWOptions>({optimizer, parameter, steps});
  }
  if (type == typeid(optim::Adagrad)) {
    Opened<optim::AdagradParamState, optim::AdagradOptions> adagrad(optimizer, parameter, steps);
    adagrad.add("sum", adagrad.state->sum());
    return adagrad.tensors;
  }
  if (type == typeid(optim::RMSprop)) {
    Opened<optim::RMSpropParamState, optim::RMSpropOptions> rms(optimizer, parameter, steps);
    rms.add("square_avg", rms.state->square_avg());
    if (rms.options.momentum() > 0) rms.add("momentum_buffer", rms.state->momentum_buffer());
    if (rms.options.centered()) rms.add("grad_avg", rms.state->grad_avg());
    return rms.tensors;
  }
  if (type == typeid(optim::SGD)) {
    Opened<optim::SGDParamState, optim::SGDOptions> sgd(optimizer, parameter, steps);
    if (sgd.options.momentum() == 0) return {};
    sgd.add("momentum_buffer", sgd.state->momentum_buffer());
    // With dampening, a buffer of zeros would change a parameter's first step.
    if (sgd.options.dampening() == 0) return sgd.tensors;
  }
  throw UsageError(
      "the state of this TorchOptimizer cannot be saved: use LibTorch's Adagrad, Adam, AdamW, "
      "RMSprop, or SGD without dampening");
}

}  // namespace stretto::detail::inline strategies
