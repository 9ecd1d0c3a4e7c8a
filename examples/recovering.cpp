// A trainer that survives failures and preemption, and resumes on any number of ranks.
//
//   stretto run -n 3 --max-restarts 3 --fault kill:rank=1,step=70 -- recovering FOLDER
//
// It fits a small network to a sine. Whatever happens, it ends on the same numbers.
#include <iostream>

#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>

#include "examples/arguments.hpp"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t samples = 960;
constexpr std::int64_t epochs = 5;

void train(stretto::World& world, const Arguments& arguments) {
  torch::manual_seed(0);
  const torch::Tensor inputs = (6 * torch::rand({samples, 1}) - 3).to(world.device());
  nn::Sequential model(stretto::Unit<nn::LinearImpl>(1, 32), nn::Tanh(),
                       stretto::Unit<nn::LinearImpl>(32, 1));
  stretto::Engine engine(world, *model, stretto::Adam{.lr = 2e-2});
  const stretto::Sampler sampler(world, samples, {.global_batch = 48});

  stretto::SamplerPosition position;
  double summed_loss = 0;
  stretto::Checkpointer checkpointer(engine, {.folder = arguments.word(0), .every_steps = 25});
  checkpointer.add("epoch", position.epoch);
  checkpointer.add("samples", position.samples);
  checkpointer.add("summed_loss", summed_loss);
  checkpointer.restore();

  while (position.epoch < epochs) {
    for (const stretto::Indices& batch : sampler.batches(position)) {
      const torch::Tensor x = inputs.index_select(0, torch::tensor(batch).to(world.device()));
      engine.backward((model->forward(x) - x.sin()).square().sum(), x.size(0));
      summed_loss += engine.step().loss;
      position = sampler.after(position, 1);
      if (!checkpointer.step()) return;
    }
  }
  checkpointer.save();
  if (world.rank() == 0) std::cout << fmt::format("the losses add up to {}\n", summed_loss);
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    train(world, Arguments(argc, argv, 1, 1, "recovering FOLDER"));
  });
}
