// Short uses of the API that no other example has, some of which the manual quotes. It is a
// GoogleTest program, whose tests run on real ranks, so it also shows how to test a trainer.
//
//   manual
#include <filesystem>

#include <gtest/gtest.h>
#include <stretto/stretto.hpp>
#include <stretto/testing.hpp>
#include <torch/torch.h>

namespace {

using namespace std::chrono_literals;

constexpr std::int64_t samples = 20;
constexpr int epochs = 2;

struct NetImpl : torch::nn::Module {
  NetImpl() { register_module("linear", linear); }
  torch::Tensor forward(const torch::Tensor& x) { return linear(x); }

  stretto::Unit<torch::nn::LinearImpl> linear{4, 1};
};
TORCH_MODULE(Net);

torch::Tensor load(const stretto::Indices& indices) {
  return torch::tensor(indices).unsqueeze(1).mul(torch::arange(4)).sin();
}

torch::Tensor summed_loss(const torch::Tensor& outputs) { return (outputs - 1).square().sum(); }

void on_two_ranks(const std::function<void(stretto::World&)>& body) {
  const auto report = stretto::testing::launch({.ranks = 2}, body);
  EXPECT_EQ(report.status, 0) << report.output;
}

TEST(Manual, Collectives) {
  on_two_ranks([](stretto::World& world) {
    const at::Tensor counts = torch::ones({3}, world.device());
    world.all_reduce(counts);  // Each is now world.size().
    EXPECT_EQ(counts.sum().item<int>(), 6);

    const at::Tensor embeddings = torch::full({4}, world.rank());
    stretto::Pending pending = world.all_gather_async(embeddings);
    const at::Tensor own_length = embeddings.square().sum();  // Other work, meanwhile.
    const at::Tensor everyones = pending.wait();
    EXPECT_TRUE(everyones[world.rank()].square().sum().equal(own_length));

    const double right = world.rank();
    const double seen = 2;
    stretto::Metrics all = stretto::sum_metrics(world, {{"right", right}, {"seen", seen}});
    const double accuracy = all["right"] / all["seen"];

    stretto::PendingMetrics later = stretto::sum_metrics_async(world, {{"seen", seen}});
    const double total = later.wait().at("seen");
    EXPECT_EQ(std::pair(accuracy, total), std::pair(0.25, 4.));
  });
}

struct Add {
  at::Tensor values;
  using Reply = double;  // Makes it a request.
};

class Total : public stretto::Actor {
 public:
  using Accepts = stretto::Messages<Add>;
  double handle(Add add) { return total_ += add.values.sum().item<double>(); }

 private:
  double total_ = 0;
};

TEST(Manual, Actors) {
  on_two_ranks([](stretto::World& world) {
    if (world.rank() == 0) world.actors().spawn<Total>("total");
    const auto total = world.actors().find<Total>(/*rank=*/0, "total");
    const double so_far = total.request(Add{torch::ones({3})}, 1min).get();
    EXPECT_EQ(stretto::sum_metrics(world, {{"replies", so_far}}).at("replies"), 3 + 6);
  });
}

TEST(Manual, AnOptimizerOfLibTorchAndAPublishedCopy) {
  on_two_ranks([](stretto::World& world) {
    const auto make = [](const stretto::Tensors& pieces, double weight_decay) {
      return std::make_unique<torch::optim::RMSprop>(
          pieces, torch::optim::RMSpropOptions().weight_decay(weight_decay));
    };
    Net net;
    stretto::Engine engine(world, *net, stretto::TorchOptimizer{.lr = 1e-2, .make = make});
    engine.backward(summed_loss(net(load({1, 2}))), 2);

    stretto::Published<NetImpl> published([] { return Net().ptr(); });
    published.publish(engine, engine.step().step);  // Every rank, on the engine's thread.
    const auto [model, step] = published.latest();  // Any thread.
    EXPECT_TRUE(model->linear->weight.equal(engine.get_parameter("linear.weight")));
    EXPECT_EQ(step, 1);
  });
}

constexpr std::int64_t width = 4;

struct Layer : stretto::Block {
  Layer() {
    register_module("up", up);
    register_module("down", down);
  }
  stretto::Tensors forward(const stretto::Tensors& in) override { return {down(up(in[0]).relu())}; }

  stretto::Linear up{width, 4 * width, {.split = stretto::Split::columns}};
  stretto::Linear down{4 * width, width, {.split = stretto::Split::rows}};
};

TEST(Manual, ABlueprintOnAMesh) {
  const auto report = stretto::testing::launch({.ranks = 4}, [](stretto::World& world) {
    stretto::Blueprint model;
    for (const char* name : {"first", "second", "third"}) {
      model.blocks.push_back({name, [] { return std::make_shared<Layer>(); }});
    }
    stretto::Engine engine(
        world, model, stretto::AdamW{},
        {.pipeline = {.ranks = 2, .schedule = stretto::PipelineSchedule::zero_bubble},
         .tensor = {.ranks = 2}});

    const auto microbatch = [](std::int64_t index) {
      return stretto::Microbatch{.inputs = {load({index})}, .targets = {load({index + 1})}};
    };
    const auto loss = [](const stretto::Tensors& outputs, const stretto::Tensors& targets) {
      return stretto::Loss{(outputs[0] - targets[0]).square().sum(), targets[0].size(0)};
    };
    engine.run({.count = 8, .load = microbatch}, loss);  // Every rank calls it.
    const stretto::StepResult result = engine.step();
    EXPECT_EQ(result.count, 8);
  });
  EXPECT_EQ(report.status, 0) << report.output;
}

TEST(Manual, Data) {
  on_two_ranks([](stretto::World& world) {
    Net net;
    stretto::Engine engine(world, *net, stretto::Sgd{});
    std::int64_t seen = 0;
    const auto train_on = [&](const torch::Tensor& batch) {
      engine.backward(summed_loss(net(batch)), batch.size(0));
      engine.step();
      seen += batch.size(0);
    };

    const stretto::Sampler sampler(world, samples, {.global_batch = 19, .seed = 1});
    for (int epoch = 0; epoch < epochs; ++epoch) {
      for (auto& batch : stretto::Loader(sampler.batches({.epoch = epoch}), load, {.workers = 2})) {
        train_on(batch);
      }
      engine.finish();  // Ranks may have unequal numbers of batches.
    }
    EXPECT_EQ(seen, epochs * samples / 2);

    stretto::SamplerPosition saved{.epoch = 1};
    for (stretto::SamplerPosition start = saved; start.epoch < epochs; start = {start.epoch + 1}) {
      std::int64_t steps = 0;
      for (auto& batch : stretto::Loader(sampler.batches(start), load)) {
        train_on(batch);
        saved = sampler.after(start, ++steps);
      }
      engine.finish();
      saved = {start.epoch + 1};
    }
    EXPECT_EQ(seen, (epochs + 1) * samples / 2);
  });
}

TEST(Manual, BatchesByTokenBudget) {
  on_two_ranks([](stretto::World& world) {
    const std::vector<std::int64_t> lengths(32, 2048);
    const std::vector<stretto::Indices> batches = stretto::batch_by_tokens(lengths, 4096);
    // A step has 8 batches.
    const stretto::Sampler sampler(world, std::ssize(batches), {.global_batch = 8});
    EXPECT_EQ(sampler.batches({}).size(), 2);
  });
}

void train(stretto::World& world) {
  constexpr std::int64_t steps = 4;
  const std::filesystem::path run = stretto::testing::folder();
  Net net;
  stretto::Engine engine(world, *net, stretto::Sgd{});
  const auto backward_on = [&](std::int64_t step) {
    engine.backward(summed_loss(net(load({step}))), 1);
  };

  double best_loss = INFINITY;
  stretto::Checkpointer checkpointer(engine, {.folder = run / "checkpoints", .every_steps = 1000});
  checkpointer.add("best_loss", best_loss);
  for (auto step = checkpointer.restore(); step < steps; ++step) {
    backward_on(step);
    best_loss = std::min(best_loss, engine.step().loss);
    if (!checkpointer.step()) return;  // It was asked to stop, and has saved.
  }
  checkpointer.save();
}

TEST(Trainer, SurvivesAKill) {
  const auto report = stretto::testing::launch(
      {.ranks = 2, .faults = {"kill:rank=1,step=3"}, .max_restarts = 1}, train);
  EXPECT_EQ(report.status, 0) << report.output;
  EXPECT_EQ(report.cause, "rank 1 (localhost) was killed by SIGKILL");
  EXPECT_EQ(report.restarts, 1);
}

TEST(Manual, TheSimulator) {
  constexpr std::uint64_t seed = 7;
  const auto body = [](stretto::testing::SimulatedRank& self) -> stretto::Future<> {
    if (self.rank() == 0) self.actors().spawn<Total>("total");
    for (int step = 1; step <= 10; ++step) {
      co_await self.step(step);  // Faults fire here.
      co_await self.actors().find<Total>(0, "total").request(Add{torch::ones({3})}, 1min);
    }
  };
  const auto report = stretto::testing::simulate(
      {.ranks = 4, .faults = {"freeze:rank=2,step=4"}, .max_restarts = 1}, seed, body);
  EXPECT_EQ(std::pair(report.status, report.restarts), std::pair(0, 1)) << report.output;
}

TEST(Manual, Watching) {
  const std::filesystem::path run = stretto::testing::folder();
  on_two_ranks([&](stretto::World& world) {
    Net net;
    stretto::Engine engine(world, *net, stretto::Sgd{});
    stretto::Checkpointer checkpointer(engine, {});
    const double training_loss = 1;
    const double validation_loss = 2;

    stretto::Trace trace(world);
    for (int step = 1; step <= 3; ++step) {
      const stretto::Trace::Span span(world, "my step");
      engine.backward(summed_loss(net(load({step}))), 1);
      engine.step();
    }
    trace.save(run / "trace.json");

    stretto::SummaryWriter writer(world, run / "tensorboard", checkpointer.restore() + 1);
    engine.backward(summed_loss(net(load({0}))), 1);
    const stretto::StepResult result = engine.step();
    writer.add_scalar("loss", result.loss, result.step);
    writer.add_scalars("losses", {{"training", training_loss}, {"validation", validation_loss}},
                       result.step);
    writer.add_parameter_histograms("parameters", engine, result.step);
    writer.add_text("notes", "With a **smaller** rate.", result.step);
    writer.export_scalars(run / "scalars.json");
  });
  for (const char* name : {"trace.json", "tensorboard/validation", "scalars.json"}) {
    EXPECT_TRUE(exists(run / name)) << name;
  }
}

}  // namespace
