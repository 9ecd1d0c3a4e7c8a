#include "stretto/strategies/tensor_parallel/transfers.hpp"

#include <fmt/ranges.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stretto/strategies/tensor_parallel/sequence_check.hpp"

namespace stretto::detail::inline strategies {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Mapping = std::function<at::Tensor(const EngineInterface&, const at::Tensor&)>;

struct TransferPair : torch::CustomClassHolder {
  TransferPair(std::weak_ptr<EngineInterface> engine, Mapping forward, Mapping backward)
      : engine(std::move(engine)), forward(std::move(forward)), backward(std::move(backward)) {}

  std::weak_ptr<EngineInterface> engine;
  Mapping forward;
  Mapping backward;
};

struct TransferFunction : torch::autograd::Function<TransferFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& value,
                            const c10::intrusive_ptr<TransferPair>& pair) {
    context->saved_data["pair"] = c10::IValue::make_capsule(pair);
    return pair->forward(*expect_alive(pair->engine), value);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto pair =
        c10::static_intrusive_pointer_cast<TransferPair>(context->saved_data["pair"].toCapsule());
    return {pair->backward(*expect_alive(pair->engine), gradients.front()), {}};
  }
};

}  // namespace

std::shared_ptr<EngineInterface> expect_alive(const std::weak_ptr<EngineInterface>& engine) {
  if (auto alive = engine.lock()) return alive;
  throw UsageError("backward reached a split layer whose engine is gone");
}

bool is_same_on_all_ranks(const EngineInterface& engine, const at::Tensor& input) {
  const at::Tensor own = input.detach().to(at::kFloat);
  const at::Tensor first = own.clone();
  engine.tensor_ranks().broadcast(first, 0);
  const at::Tensor differs = ((own - first).norm() > 0.01 * first.norm()).to(at::kInt);
  engine.tensor_ranks().all_reduce(differs);
  return differs.item<int>() == 0;
}

void expect_same_input(const EngineInterface& engine, const at::Tensor& input) {
  if (is_same_on_all_ranks(engine, input)) return;
  throw UsageError(
      "tensor ranks gave a split layer different inputs: share out the data over "
      "Engine::mesh().data, and draw random numbers only inside units");
}

at::Tensor parts_of_sequence(const at::Tensor& whole, int ranks) {
  if (whole.dim() < 2 || whole.size(-2) % ranks != 0) {
    throw UsageError(fmt::format(
        "{} tensor ranks cannot split the sequence, dimension -2, of a tensor of shape {}: pad it",
        ranks, whole.sizes().vec()));
  }
  SequenceCheck::count_split();
  return whole.unflatten(-2, {ranks, whole.size(-2) / ranks});
}

Pending start_all_gather(const EngineInterface& engine, const at::Tensor& activation) {
  if (!engine.splits_sequence()) return Pending([=] { return activation; });
  return Pending([parts = engine.tensor_ranks().all_gather_async(activation)]() mutable {
    return parts.wait().movedim(0, -3).flatten(-3, -2);
  });
}

Pending start_sum(const EngineInterface& engine, const at::Tensor& terms) {
  const World& ranks = engine.tensor_ranks();
  if (!engine.splits_sequence()) return ranks.all_reduce_async(terms);
  return ranks.reduce_scatter_async(parts_of_sequence(terms, ranks.size()).movedim(-3, 0));
}

// The terms are a result that no other node keeps, so summing them in place harms nothing.
at::Tensor sum_terms(const std::shared_ptr<EngineInterface>& engine, const at::Tensor& terms) {
  auto sum = [](auto& own, const at::Tensor& x) {
    return start_sum(own, x.variable_data()).wait().variable_data();
  };
  auto gather = [](auto& own, const at::Tensor& x) { return start_all_gather(own, x).wait(); };
  return TransferFunction::apply(terms, c10::make_intrusive<TransferPair>(engine, sum, gather));
}

at::Tensor sum_gradients(const std::shared_ptr<EngineInterface>& engine, const at::Tensor& value) {
  auto copy = [](auto& /*own*/, const at::Tensor& x) { return x.clone(); };
  auto sum = [](auto& own, const at::Tensor& x) {
    return own.tensor_ranks().all_reduce_async(x.clone()).wait();
  };
  return TransferFunction::apply(value, c10::make_intrusive<TransferPair>(engine, copy, sum));
}

}  // namespace stretto::detail::inline strategies
