#include "stretto/strategies/sharding/poisoned_grads.hpp"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include "stretto/runtime/error.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {

namespace {

at::Tensor poisoned_grad_for(const at::Tensor& tensor, const std::string& message) {
  const at::Storage storage = storage_without_memory(tensor.nbytes(), tensor.device());
  at::Tensor poisoned = at::empty({0}, tensor.options()).set_(storage, 0, tensor.sizes());
  detach_memory(storage, message);
  return poisoned;
}

}  // namespace

PoisonedGrads::PoisonedGrads(const ParameterTable& table)
    : table_(table), installed_(table.parameters.size()) {
  for (const Parameter& parameter : table.parameters) {
    poisoned_grads_.push_back(poisoned_grad_for(
        parameter.handles.front(),
        "Stretto's engine holds the gradients, and a parameter's grad cannot be used: give the "
        "engine `clip` in place of clip_grad_norm_, and take grad_norm from the result of its "
        "step"));
  }
}

void PoisonedGrads::install(Index parameter) {
  if (installed_[parameter]) return check(parameter);
  installed_[parameter] = true;
  for (const at::Tensor& handle : table_.parameters[parameter].handles) {
    handle.mutable_grad() = poisoned_grads_[parameter];
  }
}

void PoisonedGrads::check(Index parameter) const {
  for (const at::Tensor& handle : table_.parameters[parameter].handles) {
    if (handle.grad().is_same(poisoned_grads_[parameter])) continue;
    throw UsageError(fmt::format(
        "the grad of {:?} was cleared or replaced, but the engine holds the gradient: call "
        "Engine::zero_grad to drop it",
        table_.parameters[parameter].info.name));
  }
}

void PoisonedGrads::check_all() const {
  for (Index parameter = 0; parameter < installed_.size(); ++parameter) {
    if (installed_[parameter]) check(parameter);
  }
}

void PoisonedGrads::remove_all() {
  for (Index parameter = 0; parameter < installed_.size(); ++parameter) {
    if (!installed_[parameter]) continue;
    installed_[parameter] = false;
    for (const at::Tensor& handle : table_.parameters[parameter].handles)
      handle.mutable_grad().reset();
  }
}

}  // namespace stretto::detail::inline strategies
