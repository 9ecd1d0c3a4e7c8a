#include "stretto/strategies/tensor_parallel/product.hpp"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stretto/strategies/tensor_parallel/transfers.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// LibTorch refuses it if the user has capped its instructions, as by ONEDNN_MAX_CPU_ISA.
[[maybe_unused]] bool can_use_onednn() {
  const at::Tensor zeros = at::zeros({2, 2}, at::kFloat);
  try {
    multiply_by_onednn(at::empty_like(zeros), zeros, zeros, /*adds=*/false);
  } catch (const c10::Error&) {
    return false;
  }
  return true;
}

// LibTorch leaves fp32 products to MKL, which uses AVX-512 only on Intel's processors. On AMD's,
// oneDNN is twice as fast. It compiles a kernel for each shape, which small ones do not repay.
bool suits_onednn(const at::Tensor& left, const at::Tensor& right) {
#ifdef __x86_64__
  static const bool is_faster =
      __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f") && can_use_onednn();
#else
  constexpr bool is_faster = false;
#endif
  constexpr std::int64_t least_multiplications = 1 << 21;
  const auto suits = [](const at::Tensor& each) {
    return each.is_cpu() && each.scalar_type() == at::kFloat &&
           !(at::GradMode::is_enabled() && each.requires_grad());
  };
  return is_faster && at::globalContext().userEnabledMkldnn() && suits(left) && suits(right) &&
         !at::autocast::is_autocast_enabled(at::kCPU) && left.dim() > 0 &&
         left.size(-1) == right.size(0) && left.numel() * right.size(1) >= least_multiplications;
}

variable_list products(const at::Tensor& input, const std::vector<Factor>& factors) {
  variable_list outputs;
  for (const Factor& factor : factors) {
    outputs.push_back(product_of(input, factor.outputs_by_inputs().t(), factor.bias));
  }
  return outputs;
}

struct Setting : torch::CustomClassHolder {
  Setting(std::weak_ptr<EngineInterface> engine, std::vector<Factor> factors, bool gathers_input)
      : engine(std::move(engine)), factors(std::move(factors)), gathers_input(gathers_input) {}

  std::weak_ptr<EngineInterface> engine;
  std::vector<Factor> factors;
  bool gathers_input;
};

// Its operands are the input, and then each factor's weight and, if it has one, its bias.
struct Product : torch::autograd::Function<Product> {
  static variable_list forward(AutogradContext* context, at::TensorList operands,
                               const c10::intrusive_ptr<Setting>& setting) {
    context->save_for_backward(operands.vec());
    context->saved_data["setting"] = c10::IValue::make_capsule(setting);
    const at::Tensor& input = operands.front();
    variable_list outputs = products(
        setting->gathers_input ? start_all_gather(*expect_alive(setting->engine), input).wait()
                               : input,
        setting->factors);
    // Autograd would forbid changing an output in place if it were a view.
    for (at::Tensor& output : outputs) output = output.variable_data();
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto setting =
        c10::static_intrusive_pointer_cast<Setting>(context->saved_data["setting"].toCapsule());
    const auto engine =
        setting->gathers_input ? expect_alive(setting->engine) : setting->engine.lock();
    const std::vector<Factor>& factors = setting->factors;
    at::Tensor input = context->get_saved_variables().front();
    // Only this rank's part of the sequence was kept.
    Pending whole_input = setting->gathers_input ? start_all_gather(*engine, input.detach())
                                                 : Pending([=] { return input; });

    at::Tensor terms;
    for (std::size_t index = 0; index < factors.size() && context->needs_input_grad(0); ++index) {
      const at::Tensor term = product_of(gradients[index], factors[index].outputs_by_inputs());
      terms = terms.defined() ? terms.add_(term) : term;
    }
    Pending sum = setting->gathers_input && terms.defined() ? start_sum(*engine, terms)
                                                            : Pending([=] { return terms; });

    const at::Tensor x = as_rows(whole_input.wait());
    variable_list results(1);
    for (std::size_t index = 0; index < factors.size(); ++index) {
      const Factor& factor = factors[index];
      const at::Tensor dy = as_rows(gradients[index]);
      const at::Tensor left = (factor.is_transposed ? x : dy).t();
      const at::Tensor& right = factor.is_transposed ? dy : x;
      const auto write = [left = left.detach(), right](const at::Tensor& sum, bool overwrites) {
        add_product(sum, left, right, overwrites);
      };
      const bool is_due = context->needs_input_grad(results.size()) &&
                          !(engine && engine->take_gradient(factor.weight, write));
      results.push_back(is_due ? product_of(left, right) : at::Tensor());
      if (!factor.bias.defined()) continue;
      results.push_back(context->needs_input_grad(results.size()) ? dy.sum(0) : at::Tensor());
    }
    results.front() = sum.wait();
    results.emplace_back();
    return results;
  }
};

}  // namespace

at::Tensor as_rows(const at::Tensor& x) { return x.dim() == 1 ? x.unsqueeze(0) : x.flatten(0, -2); }

at::Tensor product_of(const at::Tensor& rows, const at::Tensor& matrix, const at::Tensor& bias) {
  if (!suits_onednn(rows, matrix)) return at::linear(rows, matrix.t(), bias);
  std::vector<std::int64_t> shape = rows.sizes().vec();
  shape.back() = matrix.size(1);
  const at::Tensor result = at::empty(shape, rows.options());
  multiply_by_onednn(as_rows(result), as_rows(rows), matrix, /*adds=*/false);
  return bias.defined() ? result.add_(bias) : result;
}

void add_product(at::Tensor sum, const at::Tensor& left, const at::Tensor& right, bool overwrites) {
  if (sum.scalar_type() == at::kFloat && suits_onednn(left, right)) {
    multiply_by_onednn(sum, left, right, !overwrites);
  } else if (left.scalar_type() == sum.scalar_type()) {
    overwrites ? at::mm_out(sum, left, right) : sum.addmm_(left, right);
  } else {
    overwrites ? sum.copy_(left.mm(right)) : sum.add_(left.mm(right));
  }
}

std::vector<at::Tensor> multiply(const std::shared_ptr<EngineInterface>& engine,
                                 const at::Tensor& input, const std::vector<Factor>& factors,
                                 bool gathers_input) {
  // Autocast's conversions need autograd's own nodes.
  const bool is_plain = !engine || !at::GradMode::is_enabled() ||
                        at::autocast::is_autocast_enabled(input.device().type());
  if (!gathers_input && is_plain) return products(input, factors);
  variable_list operands{input};
  for (const Factor& factor : factors) {
    operands.push_back(factor.weight);
    if (factor.bias.defined()) operands.push_back(factor.bias);
  }
  return Product::apply(at::TensorList(operands),
                        c10::make_intrusive<Setting>(engine, factors, gathers_input));
}

}  // namespace stretto::detail::inline strategies
