// Real engines in the simulator. Each seed draws a layout, uneven inputs, reads by single ranks and
// faults, and every rank must see the weights of one process. STRETTO_SEEDS sets how many seeds
// run, and STRETTO_FIRST_SEED the first.
#include <cstdlib>
#include <random>

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <torch/nn.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/strategies/unit.hpp"
#include "stretto/testing.hpp"

namespace stretto::testing {
namespace {

using namespace std::chrono_literals;

constexpr int steps = 3;
constexpr int width = 9;
constexpr int layers = 4;
constexpr double lr = 0.1;

at::Tensor pattern(at::IntArrayRef shape, int key) {
  return (at::arange(c10::multiply_integers(shape), at::kFloat) * 1.7 + key).sin().view(shape);
}

at::Tensor input_of(int step, int microbatch) {
  return pattern({2, width}, (100 * step) + microbatch);
}
at::Tensor loss_of(const at::Tensor& output) { return (output - 0.5).square().sum(); }

struct LayerImpl : Block {
  explicit LayerImpl(int number)
      : weight(register_parameter("weight", pattern({width, width}, number) / 3)) {}
  Tensors forward(const Tensors& inputs) override { return {inputs.front().mm(weight).tanh()}; }

  at::Tensor weight;
};

struct Net : torch::nn::Module {
  Net() {
    for (int number = 0; number < layers; ++number) {
      units.push_back(register_module(std::to_string(number), Unit<LayerImpl>(number)));
    }
  }
  at::Tensor forward(at::Tensor x) {
    for (const auto& unit : units) x = unit->forward(Tensors{x}).front();
    return x;
  }

  std::vector<std::shared_ptr<UnitImpl<LayerImpl>>> units;
};

/// One seed's job. The standard's distributions differ between libraries, so it draws by hand.
struct Scenario {
  explicit Scenario(std::uint64_t seed) : random(seed) {
    options.pipeline.ranks = draw(0, 2) == 0 ? draw(2, 3) : 1;
    const int data_ranks = is_pipeline() ? draw(1, 5 - options.pipeline.ranks - 1) : draw(2, 4);
    job.ranks = data_ranks * options.pipeline.ranks;
    options.sharding = static_cast<Sharding>(std::min(draw(0, 5), 3));
    if (data_ranks == 4 && draw(0, 1) == 0) options.shard_group = 2;
    options.pipeline.schedule = static_cast<PipelineSchedule>(is_pipeline() ? draw(0, 3) : 1);
    if (options.pipeline.ranks == 3) options.pipeline.chunks = 1;
    if (options.pipeline.ranks == 3 && options.pipeline.schedule == PipelineSchedule::interleaved) {
      options.pipeline.schedule = PipelineSchedule::zero_bubble;
    }
    has_strategy = draw(0, 7) == 0;
    draw_work(data_ranks);
    for (int left = draw(0, 2); left > 0; --left) draw_fault(data_ranks);
    job.max_restarts = static_cast<int>(job.faults.size());
  }

  bool is_pipeline() const { return options.pipeline.ranks > 1; }
  int draw(int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); }

  // Every rank works in the first step, and one of them in all.
  void draw_work(int data_ranks) {
    const int tireless = draw(0, job.ranks - 1);
    for (Rank rank = 0; rank < job.ranks; ++rank)
      last_step.push_back(rank == tireless ? steps : draw(1, steps));
    for (int step = 1; step <= steps; ++step) {
      std::vector<std::vector<int>>& by_rank = microbatches.emplace_back(job.ranks);
      int& count = counts.emplace_back(0);
      if (is_pipeline()) count = draw(step == 1 ? data_ranks : 1, 5);
      for (Rank rank = 0; rank < job.ranks && !is_pipeline(); ++rank) {
        const int least = step == 1 || rank == tireless ? 1 : 0;
        for (int left = step > last_step[rank] ? 0 : draw(least, 2); left > 0; --left)
          by_rank[rank].push_back(count++);
      }
      std::vector<int>& of_step = reads.emplace_back();
      for (Rank rank = 0; rank < job.ranks; ++rank) of_step.push_back(draw(-layers, layers - 1));
    }
  }

  void draw_fault(int data_ranks) {
    const Rank rank = draw(0, job.ranks - 1);
    const Rank peer = (rank + draw(1, job.ranks - 1)) % job.ranks;
    const std::array kinds{std::string("kill:"),
                           std::string("throw:"),
                           std::string("freeze:"),
                           std::string("slow:seconds=0.01,"),
                           std::string("delay:seconds=0.01,"),
                           fmt::format("delay:seconds=0.002,peer={},", peer),
                           std::string("slow-link:seconds=0.001,"),
                           fmt::format("slow-link:seconds=0.003,peer={},", peer),
                           fmt::format("partition:peer={},", peer)};
    const bool gathers = options.sharding != Sharding::ddp && data_ranks > 1;
    const std::array points{fmt::format("step={}", draw(1, steps)),
                            std::string("step=1,in=forward"), std::string("step=1,in=backward"),
                            fmt::format("step={},in=reduction", draw(1, steps)),
                            fmt::format("step={},in=gather", draw(1, steps))};
    const std::string& kind = kinds[draw(0, kinds.size() - 1)];
    job.faults.push_back(fmt::format("{}rank={},{}", kind, rank, points[draw(0, gathers ? 4 : 3)]));
  }

  /// By step, from before the first: each layer's weight in one process.
  std::vector<Tensors> expected() const {
    std::vector<Tensors> all(1);
    for (int number = 0; number < layers; ++number) all[0].push_back(LayerImpl(number).weight);
    for (int step = 1; step <= steps; ++step) {
      Tensors inputs;
      for (int index = 0; index < counts[step - 1]; ++index)
        inputs.push_back(input_of(step, index));
      at::Tensor x = at::cat(inputs);
      Tensors weights = all.back();
      for (const at::Tensor& weight : weights) x = x.mm(weight).tanh();
      const Tensors gradients = torch::autograd::grad({loss_of(x) / x.size(0)}, weights);
      for (int number = 0; number < layers; ++number) {
        weights[number] = (weights[number] - lr * gradients[number]).detach().requires_grad_();
      }
      all.push_back(weights);
    }
    return all;
  }

  std::mt19937_64 random;
  Job job{.heartbeat_timeout = 2s, .stall_timeout = 8s};
  EngineOptions options;
  bool has_strategy = false;
  std::vector<int> last_step;
  /// These three are by step. A read is of that layer, unless it is negative.
  std::vector<int> counts;
  std::vector<std::vector<std::vector<int>>> microbatches;
  std::vector<std::vector<int>> reads;
};

void expect_close(const at::Tensor& seen, const at::Tensor& expected, int step) {
  const at::NoGradGuard no_grad;
  EXPECT_LT((seen - expected).abs().max().item<double>(), 1e-5) << "after step " << step;
}

void train_in_a_loop(World& world, const Scenario& scenario, const EngineOptions& options,
                     const std::vector<Tensors>& expected) {
  Net net;
  Engine engine(world, net, Sgd{.lr = lr}, options);
  const Rank rank = world.rank();
  for (int step = 1; step <= scenario.last_step[rank]; ++step) {
    const std::vector<int>& own = scenario.microbatches[step - 1][rank];
    for (const int index : own) {
      const at::Tensor loss = loss_of(net.forward(input_of(step, index)));
      index == own.back() ? engine.backward(loss, 2) : engine.accumulate(loss, 2);
    }
    EXPECT_EQ(engine.step().count, 2 * scenario.counts[step - 1]);
    if (const int layer = scenario.reads[step - 1][rank]; layer >= 0) {
      expect_close(net.units[layer]->weight, expected[step][layer], step);
    }
  }
  engine.finish();
  for (int layer = 0; layer < layers; ++layer)
    expect_close(net.units[layer]->weight, expected[steps][layer], steps);
}

void train_a_pipeline(World& world, const Scenario& scenario, const EngineOptions& options,
                      const std::vector<Tensors>& expected) {
  Blueprint model;
  for (int number = 0; number < layers; ++number) {
    model.blocks.push_back(
        {std::to_string(number), [number] { return std::make_shared<LayerImpl>(number); }});
  }
  Engine engine(world, model, Sgd{.lr = lr}, options);
  for (int step = 1; step <= steps; ++step) {
    const auto load = [step](std::int64_t index) {
      return Microbatch{{input_of(step, static_cast<int>(index))}};
    };
    engine.run({scenario.counts[step - 1], load}, [](const Tensors& outputs, const Tensors&) {
      return Loss{loss_of(outputs.front()), 2};
    });
    EXPECT_EQ(engine.step().count, 2 * scenario.counts[step - 1]);
  }
  for (int layer = 0; layer < layers; ++layer) {
    expect_close(engine.get_parameter(fmt::format("{}.weight", layer)), expected[steps][layer],
                 steps);
  }
}

std::uint64_t number_in(const char* variable, std::uint64_t otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::stoull(value) : otherwise;
}

TEST(Protocols, GiveTheWeightsOfOneProcessOnEverySeed) {
  at::set_num_threads(1);
  const std::uint64_t first = std::getenv("STRETTO_SEED") ? 0 : number_in("STRETTO_FIRST_SEED", 0);
  for_each_seed(number_in("STRETTO_SEEDS", 400), [first](std::uint64_t index) {
    const Scenario scenario(first + index);
    const std::vector<Tensors> expected = scenario.expected();
    int finished = 0;
    const Report report = simulate(scenario.job, first + index, [&](World& world) {
      EngineOptions options = scenario.options;
      if (scenario.has_strategy) options.strategy = world.actors().spawn<Strategy>("strategy");
      (scenario.is_pipeline() ? train_a_pipeline : train_in_a_loop)(world, scenario, options,
                                                                    expected);
      ++finished;
    });
    EXPECT_EQ(report.status, 0) << report.output;
    EXPECT_GE(finished, scenario.job.ranks);
    // A restart must not hide a failure that no fault explains.
    const auto is_fatal = [](const std::string& fault) {
      return !fault.starts_with("slow") && !fault.starts_with("delay");
    };
    EXPECT_LE(report.restarts, std::ranges::count_if(scenario.job.faults, is_fatal))
        << report.output;
  });
}

}  // namespace
}  // namespace stretto::testing
