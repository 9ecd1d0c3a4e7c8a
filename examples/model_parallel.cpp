// Splits a model of your own into pipeline stages, and each of its layers among tensor ranks. The
// ranks that are left share the data. The model learns to tell which token came before each one.
//
//   stretto run -n 8 -- model_parallel [PIPELINE [TENSOR [ddp|zero1|zero2|fsdp [STEPS]]]]
//
// Nothing in the model knows the layout, and every layout gives the losses of one process.
#include <cmath>
#include <iostream>

#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>

#include "examples/arguments.hpp"

namespace {

using stretto::Split;
using stretto::Tensors;

constexpr std::int64_t vocabulary = 37;  // The tensor ranks need not divide it.
constexpr std::int64_t length = 8;
constexpr std::int64_t width = 64;
constexpr std::int64_t head_width = 16;  // They must divide the 4 heads.
constexpr int layers = 4;
constexpr std::int64_t microbatches = 4;

struct Input : stretto::Block {
  Tensors forward(const Tensors& inputs) override { return {tokens(inputs[0]) + places}; }

  stretto::Embedding tokens = register_module("tokens", stretto::Embedding(vocabulary, width));
  torch::Tensor places = register_parameter("places", torch::randn({length, width}));
};

// A layer that is split by columns feeds one that is split by rows, with no transfer in between.
struct Layer : stretto::Block {
  Tensors forward(const Tensors& inputs) override {
    torch::Tensor x = inputs[0];
    // The -1 is this rank's share of the heads.
    const Tensors heads =
        qkv(torch::rms_norm(x, width)).unflatten(2, {3, -1, head_width}).transpose(1, 3).unbind(2);
    const torch::Tensor mixed = torch::scaled_dot_product_attention(heads[0], heads[1], heads[2]);
    x = x + out(mixed.transpose(1, 2).flatten(2));
    return {x + down(torch::gelu(up(torch::rms_norm(x, width))))};
  }

  stretto::Linear linear(const char* name, std::int64_t inputs, std::int64_t outputs,
                         const stretto::LinearOptions& options) {
    return register_module(name, stretto::Linear(inputs, outputs, options));
  }

  stretto::Linear qkv = linear("qkv", width, 3 * width,
                               {.split = Split::columns, .parts = 3, .head_width = head_width});
  stretto::Linear out =
      linear("out", width, width, {.split = Split::rows, .head_width = head_width});
  stretto::Linear up = linear("up", width, 4 * width, {.split = Split::columns});
  stretto::Linear down = linear("down", 4 * width, width, {.split = Split::rows});
};

// Each tensor rank gives the logits of its own share of the vocabulary.
struct Output : stretto::Block {
  Tensors forward(const Tensors& inputs) override {
    return {scores(torch::rms_norm(inputs[0], width) / std::sqrt(width))};
  }

  stretto::Linear scores = register_module(
      "scores", stretto::Linear(width, vocabulary, {.split = Split::columns, .bias = false}));
};

// A rank builds only the blocks of its own stage.
stretto::Blueprint blueprint() {
  stretto::Blueprint model;
  model.blocks.push_back({"input", [] { return std::make_shared<Input>(); }, /*cost=*/0.1});
  for (int index = 0; index < layers; ++index) {
    model.blocks.push_back(
        {fmt::format("layers.{}", index), [] { return std::make_shared<Layer>(); }});
  }
  model.blocks.push_back({"output", [] { return std::make_shared<Output>(); }, /*cost=*/0.1});
  // One table, although the first stage and the last both use it.
  model.ties = {{"output.scores.weight", "input.tokens.weight"}};
  return model;
}

// Several ranks load each microbatch, so its contents follow from the step and its index alone.
stretto::Microbatches batch_of(int step) {
  return {
      .count = microbatches, .load = [step](std::int64_t index) -> stretto::Microbatch {
        const auto random = at::make_generator<at::CPUGeneratorImpl>((step * microbatches) + index);
        const torch::Tensor tokens = torch::randint(vocabulary, {8, length}, random, torch::kLong);
        return {.inputs = {tokens}, .targets = {tokens.roll(1, 1)}};
      }};
}

void train(stretto::World& world, const Arguments& arguments) {
  stretto::Engine engine(world, blueprint(), stretto::AdamW{.lr = 1e-2},
                         {.sharding = arguments.sharding(2),
                          .pipeline = {.ranks = arguments.count(0, 1),
                                       .schedule = stretto::PipelineSchedule::zero_bubble},
                          .tensor = {.ranks = arguments.count(1, 1)},
                          .clip = 1});
  const stretto::Mesh& mesh = engine.mesh();
  const auto loss = [&](const Tensors& outputs, const Tensors& targets) -> stretto::Loss {
    return {stretto::split_cross_entropy(mesh.tensor, outputs[0], targets[0]), targets[0].numel()};
  };
  const auto say = [&](const std::string& line) {
    if (world.rank() == 0) std::cout << line << '\n' << std::flush;
  };

  say(fmt::format("{} pipeline x {} data x {} tensor ranks", mesh.pipeline.size(), mesh.data.size(),
                  mesh.tensor.size()));
  for (int step = 1; step <= arguments.count(3, 60); ++step) {
    engine.run(batch_of(step), loss);
    const stretto::StepResult result = engine.step();
    say(fmt::format("step {}: loss {:.6f}, norm {:.6f}", step, result.loss, result.grad_norm));
  }
  say(fmt::format("new data: loss {:.6f}", engine.evaluate(batch_of(0), loss)));
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    train(world, Arguments(argc, argv, 0, 4,
                           "model_parallel [PIPELINE [TENSOR [ddp|zero1|zero2|fsdp [STEPS]]]]"));
  });
}
