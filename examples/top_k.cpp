// A strategy of your own: each rank sends only the largest elements of its gradient, and keeps the
// rest to add to its next one. That is top-k sparsification with error feedback (Stich et al.,
// 2018).
//
//   stretto run -n 2 -- top_k ddp 0.05
//
// It fits a small network to a sine, and says how much of the gradient it has sent.
#include <cmath>
#include <iostream>
#include <map>

#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>

#include "examples/arguments.hpp"

namespace {

namespace nn = torch::nn;
using namespace std::chrono_literals;

struct SentShare {
  using Reply = double;
};

class TopK : public stretto::Strategy {
 public:
  using Accepts = stretto::Messages<stretto::GradientExchange, stretto::WeightGather,
                                    stretto::WeightUpdate, SentShare>;
  using Strategy::handle;

  explicit TopK(double fraction) : fraction_(fraction) {}

  double handle(SentShare /*question*/) const { return sent_bytes_ / whole_bytes_; }

 private:
  stretto::Future<> reduce_gradient(stretto::GradientExchange exchange) override {
    torch::Tensor& kept_back = kept_back_[exchange.name];
    const torch::Tensor owed = kept_back.defined() ? kept_back + exchange.whole : exchange.whole;
    const auto k =
        static_cast<std::int64_t>(std::ceil(fraction_ * static_cast<double>(owed.numel())));

    // Choosing takes long for a large unit, and the loop has other work.
    const torch::Tensor places = co_await offload([owed, k] {
      return std::get<1>(owed.abs().topk(k, 0, /*largest=*/true, /*sorted=*/false));
    });
    const torch::Tensor values = owed.index_select(0, places);
    // A step whose gradient is not finite is skipped, and must not spoil the later ones.
    kept_back = owed.index_fill(0, places, 0).nan_to_num(0, 0, 0);

    const torch::Tensor all_places =
        co_await exchange.ranks.all_gather_async(places.to(torch::kInt));
    const torch::Tensor all_values = co_await exchange.ranks.all_gather_async(values);
    // Every rank adds in the order of the ranks, and so gets the same bits.
    const torch::Tensor sum = torch::zeros_like(owed);
    for (int rank = 0; rank < exchange.ranks.size(); ++rank) {
      sum.index_add_(0, all_places[rank], all_values[rank]);
    }
    exchange.shard.copy_(sum.narrow(0, exchange.offset, exchange.shard.numel()));

    sent_bytes_ += static_cast<double>(k * (sizeof(int) + values.element_size()));
    whole_bytes_ += static_cast<double>(owed.nbytes());
  }

  double fraction_;
  /// By the name of the flat parameter.
  std::map<std::string, torch::Tensor> kept_back_;
  double sent_bytes_ = 0;
  double whole_bytes_ = 0;
};

void train(stretto::World& world, const Arguments& arguments) {
  torch::manual_seed(0);
  const torch::Tensor inputs = (6 * torch::rand({19200, 1}) - 3).to(world.device());
  nn::Sequential net(stretto::Unit<nn::LinearImpl>(1, 64), nn::Tanh(),
                     stretto::Unit<nn::LinearImpl>(64, 64), nn::Tanh(),
                     stretto::Unit<nn::LinearImpl>(64, 1));

  const auto top_k = world.actors().spawn<TopK>("top-k", std::stod(arguments.word(1)));
  stretto::Engine engine(world, *net, stretto::Sgd{.lr = 0.02},
                         {.sharding = arguments.sharding(0), .strategy = top_k});
  const stretto::Sampler sampler(world, inputs.size(0), {.global_batch = 48});
  for (const stretto::Indices& batch : sampler.batches({.epoch = 0})) {
    const torch::Tensor x = inputs.index_select(0, torch::tensor(batch).to(world.device()));
    engine.backward((net->forward(x) - x.sin()).square().sum(), x.size(0));
    const stretto::StepResult result = engine.step();
    if (world.rank() == 0 && result.step % 50 == 0) {
      std::cout << fmt::format("step {}: loss {:.6f}\n", result.step, result.loss);
    }
  }
  const double share = top_k.request(SentShare{}, 1min).get();
  if (world.rank() == 0) std::cout << fmt::format("sent {:.3f} of the gradients' bytes\n", share);
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    train(world, Arguments(argc, argv, 2, 2, "top_k ddp|zero1|zero2|fsdp FRACTION"));
  });
}
