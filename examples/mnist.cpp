// Trains a small convolutional network on MNIST or Fashion-MNIST.
//
//   stretto run -n 2 -- mnist FOLDER [ddp|zero1|zero2|fsdp [EPOCHS]]
//
// FOLDER holds the four IDX files under their usual names, gzipped or not.
#include <iostream>

#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>

#include "examples/arguments.hpp"
#include "examples/idx.hpp"

namespace {

namespace nn = torch::nn;

// A Unit is what FSDP gathers at once. Nothing else in the model knows about ranks.
struct Net : nn::Module {
  Net() {
    register_module("first", first);
    register_module("second", second);
    register_module("classify", classify);
  }

  torch::Tensor forward(torch::Tensor x) {
    x = torch::max_pool2d(first(x).relu(), 2);
    x = torch::max_pool2d(second(x).relu(), 2);
    return classify(x.flatten(1));
  }

  stretto::Unit<nn::Conv2dImpl> first{nn::Conv2dOptions(1, 16, 5).padding(2)};
  stretto::Unit<nn::Conv2dImpl> second{nn::Conv2dOptions(16, 32, 5).padding(2)};
  stretto::Unit<nn::LinearImpl> classify{32 * 7 * 7, 10};
};

struct Images {
  torch::Tensor pixels;
  torch::Tensor labels;

  std::int64_t size() const { return labels.size(0); }
};

Images read_images(const std::string& prefix) {
  const std::string labels = prefix + "-labels-idx1-ubyte";
  Images images{read_idx(prefix + "-images-idx3-ubyte", {28, 28}), read_idx(labels, {})};
  if (images.size() != images.pixels.size(0) || images.labels.max().item<int>() > 9) {
    throw stretto::UsageError(fmt::format(
        "{:?} must hold a label from 0 to 9 for each of {} images", labels, images.pixels.size(0)));
  }
  return images;
}

// This rank's share of one epoch, made ready on another thread.
stretto::Loader<Images> batches(const stretto::World& world, const Images& all, int epoch) {
  const stretto::Sampler sampler(world, all.size(), {.global_batch = 50});
  auto load = [&all, device = world.device()](const stretto::Indices& indices) {
    const torch::Tensor rows = torch::tensor(indices);
    return Images{all.pixels.index({rows}).unsqueeze(1).to(device) / 255.0,
                  all.labels.index({rows}).to(device, torch::kLong)};
  };
  return {sampler.batches({.epoch = epoch}), load};
}

void train(stretto::World& world, const Arguments& arguments) {
  const Images training = read_images(arguments.word(0) + "/train");
  const Images test = read_images(arguments.word(0) + "/t10k");

  torch::manual_seed(0);
  Net net;
  stretto::Engine engine(world, net, stretto::Adam{.lr = 1e-3},
                         {.sharding = arguments.sharding(1)});

  for (int epoch = 0; epoch < arguments.count(2, 3); ++epoch) {
    // The loss over the training set, the test images that were right, and those that were seen.
    torch::Tensor sums = torch::zeros({3}, torch::dtype(torch::kDouble).device(world.device()));

    for (const Images& batch : batches(world, training, epoch)) {
      const torch::Tensor loss =
          nn::functional::cross_entropy(net.forward(batch.pixels), batch.labels,
                                        nn::CrossEntropyLossOptions().reduction(torch::kSum));
      engine.backward(loss, batch.size());
      engine.step();
      sums[0] += loss.detach();
    }
    engine.finish();  // Ranks may have unequal numbers of batches.

    for (const Images& batch : batches(world, test, 0)) {
      const torch::NoGradGuard no_grad;
      sums[1] += net.forward(batch.pixels).argmax(1).eq(batch.labels).sum();
      sums[2] += batch.size();
    }
    engine.finish();

    world.all_reduce(sums);
    if (world.rank() != 0) continue;
    std::cout << fmt::format("epoch {}: loss {:.6f}, {} of {} test images right ({:.2f}%)\n",
                             epoch + 1, (sums[0] / training.size()).item<double>(),
                             sums[1].item<int>(), sums[2].item<int>(),
                             (100 * sums[1] / sums[2]).item<double>())
              << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    train(world, Arguments(argc, argv, 1, 3, "mnist FOLDER [ddp|zero1|zero2|fsdp [EPOCHS]]"));
  });
}
