// Tells shapes apart from points on their surface. Clouds differ in size and batches in length, so
// ranks do unequal work, and in some steps a rank has none.
//
//   stretto run -n 3 -- point_clouds [ddp|zero1|zero2|fsdp [STEPS]]
//
// Every cloud weighs the same, and SyncBatchNorm sees the points of all ranks. So the losses are
// those of one process.
#include <iostream>

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>

#include "examples/arguments.hpp"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t shapes = 3;  // Sphere, cube and octahedron.
constexpr std::int64_t width = 32;

struct Batch {
  torch::Tensor points;             // [points, 3], one cloud after another
  std::vector<std::int64_t> sizes;  // of each cloud
  torch::Tensor labels;
};

// This rank's share of `count` clouds, from number `first` on.
Batch load(const stretto::World& world, std::int64_t first, std::int64_t count) {
  std::vector<torch::Tensor> clouds;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> labels;
  for (std::int64_t index = first + world.rank(); index < first + count; index += world.size()) {
    const auto random = at::make_generator<at::CPUGeneratorImpl>(index);
    sizes.push_back(torch::randint(20, 200, {}, random).item<std::int64_t>());
    labels.push_back(index % shapes);
    const torch::Tensor rays = torch::randn({sizes.back(), 3}, random);
    const double norm = std::array<double, shapes>{2, INFINITY, 1}[labels.back()];
    const torch::Tensor radius = 0.8 + 0.4 * torch::rand({}, random);
    clouds.push_back(radius * rays / rays.norm(norm, 1, /*keepdim=*/true));
  }
  if (clouds.empty()) return {};
  return {torch::cat(clouds).to(world.device()), sizes, torch::tensor(labels).to(world.device())};
}

// Treats each point alone.
struct Layer : nn::Module {
  Layer(std::int64_t in, std::int64_t out)
      : linear(register_module("linear", nn::Linear(nn::LinearOptions(in, out).bias(false)))),
        norm(register_module("norm", stretto::SyncBatchNorm(out))) {}

  torch::Tensor forward(const torch::Tensor& x) { return torch::gelu(norm(linear(x))); }

  nn::Linear linear;
  stretto::SyncBatchNorm norm;
};

struct PointNet : nn::Module {
  torch::Tensor forward(const Batch& batch) {
    std::vector<torch::Tensor> pooled;
    for (const torch::Tensor& cloud : second(first(batch.points)).split(batch.sizes)) {
      pooled.push_back(cloud.amax(0));
    }
    return head(torch::stack(pooled));
  }

  stretto::Unit<Layer> first{register_module("first", stretto::Unit<Layer>(3, width))};
  stretto::Unit<Layer> second{register_module("second", stretto::Unit<Layer>(width, width))};
  nn::Linear head{register_module("head", nn::Linear(width, shapes))};
};

void train(stretto::World& world, const Arguments& arguments) {
  torch::manual_seed(0);
  PointNet model;
  const int steps = arguments.count(1, 200);
  stretto::Engine engine(
      world, model, stretto::Adam{.lr = 1e-2},
      {.sharding = arguments.sharding(0), .schedule = stretto::WarmupDecay{.steps = steps}});

  std::int64_t next_cloud = 0;
  for (int step = 1; step <= steps; ++step) {
    const std::int64_t count = step % 10 == 3 ? 2 : 12 + (step % 7);
    const Batch batch = load(world, std::exchange(next_cloud, next_cloud + count), count);
    // A rank without a cloud goes straight to step(), and serves the others from there.
    if (!batch.sizes.empty()) {
      engine.backward(
          nn::functional::cross_entropy(model.forward(batch), batch.labels,
                                        nn::CrossEntropyLossOptions().reduction(torch::kSum)),
          std::ssize(batch.sizes));
    }
    const stretto::StepResult result = engine.step();
    if (world.rank() == 0 && step % 10 == 0) {
      std::cout << fmt::format("step {}: loss {:.6f}\n", step, result.loss) << std::flush;
    }
  }

  model.eval();
  const torch::NoGradGuard no_grad;
  stretto::Metrics own{{"right", 0}, {"seen", 0}};
  if (const Batch batch = load(world, next_cloud, 301); !batch.sizes.empty()) {
    own["right"] = model.forward(batch).argmax(1).eq(batch.labels).sum().item<double>();
    own["seen"] = static_cast<double>(batch.sizes.size());
  }
  engine.finish();
  stretto::Metrics all = stretto::sum_metrics(world, own);
  if (world.rank() != 0) return;
  std::cout << fmt::format("{} of {} new clouds right\n", all["right"], all["seen"]);
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    train(world, Arguments(argc, argv, 0, 2, "point_clouds [ddp|zero1|zero2|fsdp [STEPS]]"));
  });
}
