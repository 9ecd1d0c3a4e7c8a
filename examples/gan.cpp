// A generator learns to draw points on a circle, against a discriminator. Each has its own engine.
//
//   stretto run -n 2 -- gan [ddp|zero1|zero2|fsdp [STEPS]]
//
// Every rank draws the same batches and takes its own rows, so the losses are those of one process.
#include <iostream>

#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>

#include "examples/arguments.hpp"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t batch = 256;
constexpr std::int64_t noise_width = 2;
constexpr std::int64_t width = 64;
constexpr double radius = 2;

nn::Sequential network(std::int64_t in, std::int64_t out) {
  return nn::Sequential(nn::Linear(in, width), nn::SiLU(),
                        stretto::Unit<nn::LinearImpl>(width, width), nn::SiLU(),
                        nn::Linear(width, out));
}

torch::Tensor real_points() {
  const torch::Tensor rays = torch::randn({batch, 2});
  return radius * rays / rays.norm(2, 1, /*keepdim=*/true) + 0.1 * torch::randn({batch, 2});
}

// Low when the discriminator takes these points for real.
torch::Tensor doubt(const torch::Tensor& logits) { return torch::softplus(-logits).sum(); }

void train(stretto::World& world, const Arguments& arguments) {
  torch::manual_seed(0);
  nn::Sequential generator = network(noise_width, 2);
  nn::Sequential discriminator = network(2, 1);
  const stretto::EngineOptions options{.sharding = arguments.sharding(0)};
  stretto::Engine generating(world, *generator, stretto::Adam{.lr = 1e-3, .beta1 = 0.5}, options);
  stretto::Engine judging(world, *discriminator, stretto::Adam{.lr = 1e-2, .beta1 = 0.5}, options);

  auto own_rows = [&](const torch::Tensor& all) {
    return all.tensor_split(world.size())[world.rank()].to(world.device());
  };
  const int steps = arguments.count(1, 600);
  for (int step = 1; step <= steps; ++step) {
    const torch::Tensor real = own_rows(real_points());
    const torch::Tensor fake = generator->forward(own_rows(torch::randn({batch, noise_width})));
    const std::int64_t count = real.size(0);

    const torch::Tensor logits = discriminator->forward(torch::cat({real, fake.detach()}));
    judging.backward(doubt(logits.slice(0, 0, count)) + doubt(-logits.slice(0, count)), count);
    const double judging_loss = judging.step().loss;

    generating.backward(doubt(discriminator->forward(fake)), count);
    judging.zero_grad();  // That pass went through the discriminator too.
    const double generating_loss = generating.step().loss;

    if (world.rank() != 0 || (step != 10 && step % 100 != 0)) continue;
    std::cout << fmt::format("step {}: discriminator's loss {:.6f}, generator's loss {:.6f}\n",
                             step, judging_loss, generating_loss)
              << std::flush;
  }

  const torch::NoGradGuard no_grad;
  const torch::Tensor points = generator->forward(own_rows(torch::randn({4000, noise_width})));
  const torch::Tensor is_near = (points.norm(2, 1) - radius).abs() < 0.5;
  const torch::Tensor quadrant = 2 * points.select(1, 0).gt(0) + points.select(1, 1).gt(0);
  const torch::Tensor counts = torch::bincount(quadrant.masked_select(is_near), {}, 4);
  world.all_reduce(counts);
  if (world.rank() != 0) return;
  std::cout << "of 4000 points, near the circle in each quadrant:";
  for (const torch::Tensor& count : counts.unbind()) std::cout << ' ' << count.item<int>();
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    train(world, Arguments(argc, argv, 0, 2, "gan [ddp|zero1|zero2|fsdp [STEPS]]"));
  });
}
