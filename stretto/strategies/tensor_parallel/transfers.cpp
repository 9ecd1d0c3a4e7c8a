#include "stretto/strategies/tensor_parallel/transfers.hpp"

#include <fmt/ranges.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stretto/strategies/tensor_parallel/sequence_check.hpp"

namespace stretto::detail::inline strategies {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Mapping = std::function<at::Tensor(const UnitHost&, const at::Tensor&)>;

struct Way : torch::CustomClassHolder {
  Way(std::weak_ptr<UnitHost> host, Mapping forward, Mapping backward)
      : host(std::move(host)), forward(std::move(forward)), backward(std::move(backward)) {}

  std::weak_ptr<UnitHost> host;
  Mapping forward;
  Mapping backward;
};

struct Transferred : torch::autograd::Function<Transferred> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& value,
                            const c10::intrusive_ptr<Way>& way) {
    context->saved_data["way"] = c10::IValue::make_capsule(way);
    return way->forward(*expect_alive(way->host), value);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto way =
        c10::static_intrusive_pointer_cast<Way>(context->saved_data["way"].toCapsule());
    return {way->backward(*expect_alive(way->host), gradients.front()), {}};
  }
};

}  // namespace

std::shared_ptr<UnitHost> expect_alive(const std::weak_ptr<UnitHost>& host) {
  if (auto alive = host.lock()) return alive;
  throw UsageError("backward reached a split layer whose engine is gone");
}

bool is_same_on_all_ranks(const UnitHost& host, const at::Tensor& input) {
  const at::Tensor own = input.detach().to(at::kFloat);
  const at::Tensor first = own.clone();
  host.tensor_ranks().broadcast(first, 0);
  const at::Tensor differs = ((own - first).norm() > 0.01 * first.norm()).to(at::kInt);
  host.tensor_ranks().all_reduce(differs);
  return differs.item<int>() == 0;
}

void expect_same_input(const UnitHost& host, const at::Tensor& input) {
  if (is_same_on_all_ranks(host, input)) return;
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

Pending start_all_gather(const UnitHost& host, const at::Tensor& activation) {
  if (!host.splits_sequence()) return Pending([=] { return activation; });
  return Pending([parts = host.tensor_ranks().all_gather_async(activation)]() mutable {
    return parts.wait().movedim(0, -3).flatten(-3, -2);
  });
}

Pending start_sum(const UnitHost& host, const at::Tensor& terms) {
  const World& ranks = host.tensor_ranks();
  if (!host.splits_sequence()) return ranks.all_reduce_async(terms);
  return ranks.reduce_scatter_async(parts_of_sequence(terms, ranks.size()).movedim(-3, 0));
}

// The terms are a result that no other node keeps, so summing them in place harms nothing.
at::Tensor sum_terms(const std::shared_ptr<UnitHost>& host, const at::Tensor& terms) {
  auto sum = [](auto& own, const at::Tensor& x) {
    return start_sum(own, x.variable_data()).wait().variable_data();
  };
  auto spread = [](auto& own, const at::Tensor& x) { return start_all_gather(own, x).wait(); };
  return Transferred::apply(terms, c10::make_intrusive<Way>(host, sum, spread));
}

at::Tensor sum_gradients(const std::shared_ptr<UnitHost>& host, const at::Tensor& value) {
  auto copy = [](auto& /*own*/, const at::Tensor& x) { return x.clone(); };
  auto sum = [](auto& own, const at::Tensor& x) {
    return own.tensor_ranks().all_reduce_async(x.clone()).wait();
  };
  return Transferred::apply(value, c10::make_intrusive<Way>(host, copy, sum));
}

}  // namespace stretto::detail::inline strategies
