// The least that a trainer needs. It fits a small network to a sine.
//
//   stretto run -n 4 -- first_trainer
#include <iostream>

#include <stretto/stretto.hpp>
#include <torch/torch.h>

namespace nn = torch::nn;

void train(stretto::World& world) {
  torch::manual_seed(0);
  const torch::Tensor inputs = 6 * torch::rand({6400, 1}) - 3;
  nn::Sequential net(stretto::Unit<nn::LinearImpl>(1, 32), nn::Tanh(),
                     stretto::Unit<nn::LinearImpl>(32, 1));

  stretto::Engine engine(world, *net, stretto::AdamW{.lr = 2e-2},
                         {.sharding = stretto::Sharding::fsdp});
  const stretto::Sampler sampler(world, inputs.size(0), {.global_batch = 32});
  for (const stretto::Indices& batch : sampler.batches({.epoch = 0})) {
    const torch::Tensor x = inputs.index({torch::tensor(batch)}).to(world.device());
    engine.backward((net->forward(x) - x.sin()).square().sum(), x.size(0));
    const stretto::StepResult result = engine.step();
    if (world.rank() == 0 && result.step % 50 == 0) std::cout << "loss " << result.loss << '\n';
  }
  engine.finish();  // Ranks may have unequal numbers of batches.
}

int main() { return stretto::run(train); }
