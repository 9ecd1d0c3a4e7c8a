// Users' actors in whole jobs: their collectives, faults that are aimed at them, independent ranks,
// and learners that feed generators.
#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include <gmock/gmock.h>
#include <torch/nn.h>

#include "stretto/stretto.hpp"
#include "stretto/testing.hpp"

namespace stretto::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Sum {
  double value = 0;
  using Reply = double;
};

/// Adds a value to those of the actors of its name on the other ranks.
class Summer : public Actor {
 public:
  using Accepts = Messages<Sum>;
  explicit Summer(World world) : world_(std::move(world)) {}

  Future<double> handle(Sum sum) {
    const at::Tensor total = co_await world_.all_reduce_async(at::tensor(sum.value, at::kDouble));
    co_return total.item<double>();
  }

 private:
  World world_;
};

TEST(ActorsCollectives, NeverMeetTheProgramsAndOutlastIt) {
  for_each_seed(30, [](std::uint64_t seed) {
    const Report report = simulate({.ranks = 3}, seed, [](World& world) {
      const auto own = world.actors().spawn<Summer>("summer", world);
      // The two calls look alike, and come in another order on rank 1.
      const at::Tensor of_program = at::tensor(100.0, at::kDouble);
      if (world.rank() == 1) world.all_reduce(of_program);
      const Future<double> of_actors = own.request(Sum{1}, 1min);
      if (world.rank() != 1) world.all_reduce(of_program);
      EXPECT_EQ(of_actors.get(), 3);
      EXPECT_EQ(of_program.item<double>(), 300);
      if (world.rank() != 0) return;
      sleep_for(1s);
      std::vector<Future<double>> sums;
      sums.reserve(3);
      for (Rank rank = 0; rank < 3; ++rank)
        sums.push_back(world.actors().find<Summer>(rank, "summer").request(Sum{2}, 1min));
      for (const auto& sum : sums) EXPECT_EQ(sum.get(), 6);
    });
    EXPECT_EQ(report.status, 0) << report.output;
  });
}

struct Sleep {
  Duration time{};
  using Reply = void;
};

class Blocker : public Actor {
 public:
  using Accepts = Messages<Sleep, Sum>;
  explicit Blocker(World world) : world_(std::move(world)) {}

  void handle(Sleep sleep) { std::this_thread::sleep_for(sleep.time); }
  double handle(Sum /*sum*/) {
    world_.barrier();
    return 0;
  }

 private:
  World world_;
};

TEST(BlockedLoop, NamesTheActorInAWarningAndThenInTheReport) {
  const Report report = launch({.ranks = 1, .stall_timeout = 2s}, [](World& world) {
    world.actors().spawn<Blocker>("sleeper", world).request(Sleep{1h}, 2h).get();
  });
  EXPECT_EQ(report.status, 1);
  EXPECT_THAT(report.output,
              HasSubstr("[rank 0] stretto: actor \"sleeper\" has blocked the rank's loop"));
  EXPECT_THAT(report.cause, HasSubstr("failed: actor \"sleeper\" has blocked the rank's loop"));
}

TEST(BlockedLoop, ABlockingCallIsRefusedByName) {
  const Report report = simulate({}, 1, [](World& world) {
    world.actors().spawn<Blocker>("waiter", world).request(Sum{}, 1min).get();
  });
  EXPECT_THAT(report.cause, HasSubstr("actor \"waiter\" may not block its loop"));
}

struct Tally {
  using Reply = int;
};
struct Losses {
  using Reply = std::vector<std::string>;
};

class Tallier : public Actor {
 public:
  using Accepts = Messages<Tally, Losses>;
  int handle(Tally /*tally*/) { return ++count_; }
  std::vector<std::string> handle(Losses /*losses*/) { return losses_; }

 private:
  void on_peer_lost(Rank peer, const std::string& /*reason*/) override {
    losses_.push_back(std::to_string(peer));
  }

  int count_ = 0;
  std::vector<std::string> losses_;
};

class Supervisor : public Actor {
  void on_start() override { spawn<Tallier>("counter"); }
  bool on_failure(const Failure& /*failure*/) override {
    on_start();
    return true;
  }
};

/// Gives 0 for each request that fails.
std::vector<int> count_on(const World& world, Rank rank, int times) {
  std::vector<int> counts;
  for (int time = 0; time < times; ++time) {
    const Future<int> count = world.actors().find<Tallier>(rank, "counter").request(Tally{}, 1min);
    count.wait_for(Duration::max());
    counts.push_back(count.error() ? 0 : count.get());
  }
  return counts;
}

TEST(ActorFaults, AThrowGoesToTheSupervisorAndADelayKeepsTheOrder) {
  const Job job{.faults = {"throw:rank=1,actor=counter,message=3",
                           "delay:rank=1,actor=counter,message=4,seconds=30"}};
  const Report report = simulate(job, 1, [](World& world) {
    if (world.rank() == 1) return void(world.actors().spawn<Supervisor>("supervisor"));
    EXPECT_THAT(count_on(world, 1, 3), ElementsAre(1, 2, 0));
    const auto counter = world.actors().find<Tallier>(1, "counter");
    const Future<int> delayed = counter.request(Tally{}, 1min);
    const Future<int> behind = counter.request(Tally{}, 1min);
    EXPECT_FALSE(behind.wait_for(29s));
    EXPECT_EQ(delayed.get(), 1);
    EXPECT_EQ(behind.get(), 2);
  });
  EXPECT_EQ(report.status, 0) << report.output;
}

TEST(LinkFaults, TwoPartedHostsEndInAReportAndRecover) {
  const Job job{.ranks = 4,
                .hosts = 2,
                .faults = {"partition:host=host0,peer=host1,step=2"},
                .max_restarts = 1,
                .stall_timeout = 10s};
  const auto body = [](World& world) {
    for (int step = 1; step <= 3; ++step) {
      world.mark_step(step);
      world.barrier();
    }
  };
  for_each_seed(10, [&](std::uint64_t seed) {
    const Report report = simulate(job, seed, body);
    EXPECT_EQ(report.status, 0) << report.output;
    EXPECT_EQ(report.restarts, 1);
    EXPECT_THAT(report.cause,
                ::testing::ContainsRegex("^the data path between rank . .host0. and "
                                         "rank . .host1. has carried nothing for 9 s"));
  });
  Job real = job;
  real.heartbeat_timeout = 3s;
  const Report report = launch(real, body);
  EXPECT_THAT(report.cause, ::testing::StartsWith("the data path between"));
  EXPECT_EQ(report.status, 0) << report.output;
  EXPECT_EQ(report.restarts, 1);
}

TEST(LinkFaults, AHostThatTheJobCanDoWithoutIsLeftOutWithItsBrokenPaths) {
  const Job job{.ranks = 3,
                .hosts = 3,
                .faults = {"partition:host=host1,step=2"},
                .max_restarts = 1,
                .min_ranks = 2};
  for_each_seed(10, [&](std::uint64_t seed) {
    const Report report = simulate(job, seed, [](World& world) {
      for (int step = 1; step <= 3; ++step) {
        world.mark_step(step);
        world.all_gather(at::ones({1 << 18}));
      }
    });
    EXPECT_EQ(report.status, 0) << report.output;
    EXPECT_THAT(report.cause, ::testing::EndsWith("leaving out host1"));
  });
}

TEST(LinkFaults, ALoopThatIsBlockedIsNoBrokenPath) {
  struct Block {
    using Reply = void;
  };
  struct Sleeper : Actor {
    using Accepts = Messages<Block>;
    static void handle(Block /*block*/) { std::this_thread::sleep_for(5s); }
  };
  const Report report = launch({.hosts = 2, .heartbeat_timeout = 3s}, [](World& world) {
    world.barrier();
    if (world.rank() == 1) world.actors().spawn<Sleeper>("sleeper").request(Block{}, 1min).get();
    world.barrier();
  });
  EXPECT_EQ(report.status, 0) << report.output;
}

TEST(LinkFaults, ARangeIsDrawnFromTheSeed) {
  const auto cause = [](std::uint64_t seed) {
    return simulate({.ranks = 4, .faults = {"kill:rank=0..3,step=1..2"}}, seed, [](World& world) {
      for (int step = 1; step <= 2; ++step) world.mark_step(step);
    });
  };
  std::set<std::string> causes;
  for (int seed = 0; seed < 20; ++seed) causes.insert(cause(seed).cause);
  EXPECT_EQ(causes.size(), 4);
  EXPECT_EQ(cause(7).output, cause(7).output);
  EXPECT_THAT(cause(7).output, HasSubstr("STRETTO_SEED=7 draws the same"));
}

TEST(IndependentRanks, ComeBackAloneAndTheOthersHearOfIt) {
  for (const std::string kind : {"kill", "freeze", "throw"}) {
    const Job job{.ranks = 3,
                  .hosts = 2,
                  .faults = {kind + ":rank=2,actor=counter,message=2"},
                  .independent = {2}};
    for_each_seed(20, [&](std::uint64_t seed) {
      const Report report = simulate(job, seed, [](World& world) {
        const auto own = world.actors().spawn<Tallier>("counter");
        if (world.rank() == 2) return;
        EXPECT_EQ(world.restarts(), 0);
        if (world.rank() == 0) {
          EXPECT_THAT(count_on(world, 2, 2), ElementsAre(1, 0));
          sleep_for(1s);
          EXPECT_THAT(count_on(world, 2, 2), ElementsAre(1, 2));
        }
        world.subset({0, 1}).barrier();
        EXPECT_THAT(own.request(Losses{}, 1min).get(), ElementsAre("2"));
      });
      EXPECT_EQ(report.status, 0) << report.output;
      EXPECT_EQ(report.restarts, 0);
      EXPECT_EQ(report.restarts_alone, 1);
    });
  }
}

TEST(IndependentRanks, OneThatCannotRunEndsTheJob) {
  const Report report = simulate({.independent = {1}}, 1, [](World& world) {
    if (world.rank() == 1) throw Error("no model");
  });
  EXPECT_EQ(report.status, 1);
  EXPECT_EQ(report.restarts_alone, 3);
  EXPECT_THAT(report.output, HasSubstr("failed: no model; gave up after 3 restarts in a row"));
}

TEST(IndependentRanks, ShareNoCollective) {
  const Report report = simulate({.independent = {1}}, 1, [](World& world) { world.barrier(); });
  EXPECT_EQ(report.status, 2);
  EXPECT_THAT(report.output, HasSubstr("rank 1 is --independent"));
}

torch::nn::Sequential make_policy(int width = 24) {
  return torch::nn::Sequential(Unit<torch::nn::LinearImpl>(width, width),
                               Unit<torch::nn::LinearImpl>(width, 3));
}

/// Every weight of version v is v, since each step takes a gradient of -1.
void learn(const World& learners, int width, const std::function<bool(int step)>& goes_on) {
  torch::nn::Sequential policy = make_policy(width);
  for (at::Tensor& weight : policy->parameters()) weight.detach().zero_();
  Engine engine(learners, *policy, Sgd{.lr = 1});
  Publisher publisher(engine, "policy");
  for (int step = 0; goes_on(step); ++step) {
    publisher.publish(step);
    engine.backward(policy->forward(at::zeros({1, width})).sum() * 0, 1);
    for (at::Tensor& weight : policy->parameters()) weight.grad().fill_(-1);
    EXPECT_EQ(engine.step().step, step + 1);
  }
}

void expect_version(const at::Tensor& weight, std::int64_t version) {
  EXPECT_TRUE(weight.eq(version).all().item<bool>()) << "a weight is not of version " << version;
}

TEST(Publishing, AGeneratorGetsOneWholeVersionThroughKillsAndSlowLinks) {
  const Job job{
      .ranks = 3,
      .faults = {"kill:rank=2,step=2..4", "slow-link:rank=0..1,peer=2,step=1..3,seconds=0.002",
                 "delay:rank=1,step=2..9,seconds=0.01"},
      .independent = {2}};
  for_each_seed(40, [&](std::uint64_t seed) {
    const Report report = simulate(job, seed, [](World& world) {
      if (world.rank() < 2)
        return learn(world.subset({0, 1}), 24, [](int step) { return step <= 12; });
      torch::nn::Sequential policy = make_policy();
      Subscriber subscriber(world, "policy", 1);
      std::int64_t version = -1;
      for (int pull = 1; version < 12 || pull <= 4; ++pull) {
        world.mark_step(pull);
        version = subscriber.pull(*policy, std::min<std::int64_t>(version + 1, 12));
        for (const at::Tensor& weight : policy->parameters()) expect_version(weight, version);
      }
    });
    EXPECT_EQ(report.status, 0) << report.output;
    EXPECT_EQ(report.restarts, 0);
  });
}

TEST(Publishing, TheRanksOfAShardedGeneratorGetTheSameVersion) {
  for_each_seed(20, [](std::uint64_t seed) {
    const Report report = simulate({.ranks = 5}, seed, [](World& world) {
      if (world.rank() < 2)
        return learn(world.subset({0, 1}), 24, [](int step) { return step <= 8; });
      torch::nn::Sequential policy = make_policy();
      Engine engine(world.subset({2, 3, 4}), *policy, Sgd{});
      Subscriber subscriber(world, "policy", 0);
      for (std::int64_t version = -1; version < 8;) {
        version = subscriber.pull(engine, version + 1);
        for (const at::Tensor& weight : policy->parameters()) expect_version(weight, version);
      }
    });
    EXPECT_EQ(report.status, 0) << report.output;
  });
}

TEST(Publishing, LearnersRunOnThroughKillsOfAGeneratorThatPulls) {
  constexpr int kills = 8;
  constexpr int width = 512;
  const Report report =
      launch({.ranks = 3, .flags = {"--threads=1"}, .independent = {2}}, [](World& world) {
        const std::filesystem::path done = folder() / "done";
        if (world.rank() < 2) {
          const World learners = world.subset({0, 1});
          return learn(learners, width, [&](int /*step*/) {
            sleep_for(10ms);
            const at::Tensor is_done = at::tensor(std::filesystem::exists(done) ? 1 : 0);
            learners.all_reduce(is_done, Reduction::max);
            return is_done.item<int>() == 0;
          });
        }
        torch::nn::Sequential policy = make_policy(width);
        Subscriber subscriber(world, "policy", 0);
        const auto pull = [&] {
          const std::int64_t version = subscriber.pull(*policy);
          for (const at::Tensor& weight : policy->parameters()) expect_version(weight, version);
        };
        pull();
        if (world.restarts() == kills) return void(std::ofstream(done));
        std::thread([delay = std::mt19937(world.restarts())() % 20000] {
          std::this_thread::sleep_for(std::chrono::microseconds(delay));
          std::raise(SIGKILL);
        }).detach();
        while (true) pull();
      });
  EXPECT_EQ(report.status, 0) << report.output;
  EXPECT_EQ(report.restarts, 0);
  EXPECT_EQ(report.restarts_alone, kills);
}

TEST(SimulatedTrainer, RecoversFromAKillInASaveAndAnotherInTheRecovery) {
  const auto weights_under = [](const std::vector<std::string>& faults, std::uint64_t seed) {
    const std::filesystem::path saves = folder() / "saves";
    std::filesystem::remove_all(saves);
    at::Tensor weights;
    const Report report =
        simulate({.ranks = 3, .faults = faults, .max_restarts = 2}, seed, [&](World& world) {
          torch::nn::Sequential net = make_policy();
          Engine engine(world, *net, AdamW{.lr = 0.01});
          Checkpointer checkpointer(engine, {.folder = saves, .every_steps = 2});
          for (std::int64_t step = checkpointer.restore(); step < 6; ++step) {
            engine.backward(net->forward(at::rand({2, 24})).square().sum(), 2);
            engine.step();
            if (!checkpointer.step()) return;
          }
          weights = engine.get_parameter("0.weight");
        });
    EXPECT_EQ(report.status, 0) << report.output;
    EXPECT_EQ(report.restarts, std::ssize(faults));
    return weights;
  };
  const at::Tensor unbroken = weights_under({}, 0);
  for_each_seed(5, [&](std::uint64_t seed) {
    EXPECT_TRUE(
        weights_under({"kill:rank=0..2,step=4,in=checkpoint", "kill:rank=0..2,in=recovery"}, seed)
            .equal(unbroken));
  });
}

}  // namespace
}  // namespace stretto::testing
