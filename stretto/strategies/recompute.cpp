#include "stretto/strategies/recompute.hpp"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stretto/runtime/error.hpp"
#include "stretto/strategies/random.hpp"

namespace stretto::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

variable_list copies_of(const variable_list& tensors) {
  variable_list copies;
  for (const at::Tensor& tensor : tensors) copies.push_back(tensor.detach().clone());
  return copies;
}

void overwrite(const variable_list& tensors, const variable_list& values) {
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    tensors[index].variable_data().copy_(values[index]);
  }
}

struct Rerun : torch::CustomClassHolder {
  Rerun(TensorFunction body, variable_list buffers, at::Device device)
      : body(std::move(body)), buffers(std::move(buffers)), device(device), random(device) {}

  TensorFunction body;
  variable_list buffers;
  variable_list buffers_before = copies_of(buffers);
  at::Device device;
  RandomState random;
};

void backward_through(const Rerun& job, const variable_list& inputs,
                      const variable_list& gradients) {
  const RandomGuard same_numbers(job.device, job.random);
  const at::AutoGradMode with_graph(true);
  const variable_list outputs = job.body(inputs);
  variable_list roots;
  variable_list seeds;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    if (!outputs[index].requires_grad() || !gradients[index].defined()) continue;
    roots.push_back(outputs[index]);
    seeds.push_back(gradients[index]);
  }
  if (!roots.empty()) torch::autograd::backward(roots, seeds);
}

std::int64_t changes_of(at::TensorList tensors) {
  std::int64_t changes = 0;
  for (const at::Tensor& tensor : tensors) changes += tensor._version();
  return changes;
}

struct Recomputed : torch::autograd::Function<Recomputed> {
  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const at::Tensor& /*anchor*/, const c10::intrusive_ptr<Rerun>& job) {
    context->set_materialize_grads(false);
    context->save_for_backward(inputs.vec());
    context->saved_data["job"] = c10::IValue::make_capsule(job);
    const std::int64_t before = changes_of(inputs);
    variable_list outputs = job->body(inputs.vec());
    if (changes_of(inputs) != before) {
      throw UsageError(
          "a recomputed unit changed its input in place, so it cannot run again: write "
          "`x = x + y` for `x += y`, and begin with no in-place ReLU");
    }
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto job =
        c10::static_intrusive_pointer_cast<Rerun>(context->saved_data["job"].toCapsule());
    variable_list inputs = context->get_saved_variables();
    for (at::Tensor& input : inputs) input = input.detach().requires_grad_(input.requires_grad());

    const variable_list current = copies_of(job->buffers);
    overwrite(job->buffers, job->buffers_before);
    backward_through(*job, inputs, gradients);
    overwrite(job->buffers, current);

    variable_list results;
    for (const at::Tensor& input : inputs) results.push_back(input.grad());
    results.resize(inputs.size() + 2);
    return results;
  }
};

}  // namespace

std::vector<at::Tensor> run_recomputed(TensorFunction body, std::vector<at::Tensor> inputs,
                                       const at::Tensor& anchor, std::vector<at::Tensor> buffers) {
  const auto job = c10::make_intrusive<Rerun>(std::move(body), std::move(buffers), anchor.device());
  return Recomputed::apply(at::TensorList(inputs), anchor, job);
}

std::vector<at::Tensor> swap_tensors(const TensorSlots& slots,
                                     const std::vector<at::Tensor>& values) {
  std::vector<at::Tensor> before;
  before.reserve(slots.size());
  for (at::Tensor* slot : slots) {
    before.push_back(std::exchange(*slot, values.empty() ? at::empty({0}) : values[before.size()]));
  }
  return before;
}

}  // namespace stretto::detail
