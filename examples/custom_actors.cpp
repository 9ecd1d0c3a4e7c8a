// Reinforcement learning with threads and actors of its own. The first half of the ranks are
// learners, which share one sharded policy. The others each run two players, which stream games to
// the learners and are sent fresh weights. A lone rank does both.
//
//   stretto run -n 4 -- custom_actors [ddp|zero1|zero2|fsdp [STEPS [LEAD]]]
//
// A player may be LEAD steps ahead of the learners. So the weights that it plays with are at most
// LEAD - 1 updates stale when its games are learnt from, and no queue can grow beyond LEAD.
#include <future>
#include <iostream>

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>

#include "examples/arguments.hpp"

namespace {

namespace nn = torch::nn;

constexpr auto patience = std::chrono::minutes(2);
constexpr std::int64_t games = 32;
constexpr int moves = 6;
constexpr int players_per_rank = 2;

// ---- Messages and actors

struct Weights {
  std::int64_t step = -1;  // The updates that are in them.
  std::map<std::string, torch::Tensor> values;
};

struct FetchWeights {
  std::int64_t least_step;
  using Reply = Weights;
};

// On each players' rank: keeps the newest weights.
class Board : public stretto::Actor {
 public:
  using Accepts = stretto::Messages<Weights, FetchWeights>;

  void handle(Weights weights) {
    newest_ = std::move(weights);
    std::exchange(changed_, {}).fulfil();
  }

  stretto::Future<Weights> handle(FetchWeights fetch) {
    while (newest_.step < fetch.least_step) co_await changed_.future();
    co_return newest_;
  }

 private:
  Weights newest_;
  stretto::Promise<> changed_;
};

using Turn = std::pair<std::int64_t, int>;  // A step, and a player.

struct Experience {
  Turn turn;
  std::int64_t weights_step;
  torch::Tensor positions, actions, log_chances, returns;  // Each is [moves, games, ...].
};

struct TakeExperience {
  Turn turn;
  using Reply = Experience;
};

// On each learners' rank: keeps experience until its step has come.
class Inbox : public stretto::Actor {
 public:
  using Accepts = stretto::Messages<Experience, TakeExperience>;

  void handle(const Experience& experience) { slots_[experience.turn].fulfil(experience); }

  stretto::Future<Experience> handle(TakeExperience take) {
    Experience experience = co_await slots_[take.turn].future();
    slots_.erase(take.turn);
    co_return experience;
  }

 private:
  std::map<Turn, stretto::Promise<Experience>> slots_;
};

// ---- Players and learners

// From a position in the plane to the log-chances of going east, west, north and south.
nn::Sequential make_policy() {
  return nn::Sequential(stretto::Unit<nn::LinearImpl>(2, 32), nn::Tanh(),
                        stretto::Unit<nn::LinearImpl>(32, 4), nn::LogSoftmax(-1));
}

struct Plan {
  stretto::Sharding sharding;
  int steps;
  int lead;
  int learners;  // On the ranks from 0. Player p feeds learner p % learners.
  stretto::Rank first_with_players;
  int players;
};

// A game starts somewhere, and each move is rewarded by how much nearer to the origin it leads.
void play(const stretto::World& world, const Plan& plan, int player, nn::Sequential policy) {
  const torch::NoGradGuard no_grad;
  const auto board = world.actors().find<Board>(world.rank(), "board");
  const auto inbox = world.actors().find<Inbox>(player % plan.learners, "inbox");
  const auto random = at::make_generator<at::CPUGeneratorImpl>(player);
  const torch::Tensor strides = torch::tensor({{0.2, 0.}, {-0.2, 0.}, {0., 0.2}, {0., -0.2}});

  for (std::int64_t step = 1; step <= plan.steps; ++step) {
    const FetchWeights fetch{std::max<std::int64_t>(step - plan.lead, 0)};
    const Weights weights = board.request(fetch, patience).get();
    for (auto& own : policy->named_parameters()) own->copy_(weights.values.at(own.key()));

    std::vector<torch::Tensor> positions, actions, log_chances;
    torch::Tensor position = torch::randn({games, 2}, random);
    for (int move = 0; move < moves; ++move) {
      const torch::Tensor choices = policy->forward(position);
      positions.push_back(position);
      actions.push_back(choices.exp().multinomial(1, false, random));
      log_chances.push_back(choices.gather(1, actions.back()));
      position = position + strides.index_select(0, actions.back().flatten());
    }
    const torch::Tensor path = torch::stack(positions);
    inbox.send(Experience{{step, player},
                          weights.step,
                          path,
                          torch::stack(actions),
                          torch::stack(log_chances),
                          path.norm(2, -1) - position.norm(2, -1)});
  }
}

void learn(const stretto::World& world, const Plan& plan, nn::Sequential policy) {
  std::vector<stretto::Rank> ranks(plan.learners);
  std::iota(ranks.begin(), ranks.end(), 0);
  const stretto::World learners = world.subset(ranks);
  stretto::Engine engine(learners, *policy, stretto::Adam{.lr = 1e-2}, {.sharding = plan.sharding});
  const auto inbox = world.actors().find<Inbox>(world.rank(), "inbox");

  for (std::int64_t step = 1; step <= plan.steps; ++step) {
    // All learners put the weights together, and each sends them to some of the boards.
    Weights weights{.step = step - 1};
    for (const auto& info : engine.parameters()) {
      weights.values[info.name] = engine.get_parameter(info.name);
    }
    for (int rank = plan.first_with_players + learners.rank(); rank < world.size();
         rank += plan.learners) {
      world.actors().find<Board>(rank, "board").send(weights);
    }

    const torch::Tensor staleness = torch::zeros({}, torch::kLong);
    double score = 0;
    for (int player = learners.rank(); player < plan.players; player += plan.learners) {
      const Experience seen = inbox.request(TakeExperience{{step, player}}, patience).get();
      staleness.clamp_min_(weights.step - seen.weights_step);
      score += seen.returns[0].mean().item<double>() / plan.players;

      // A policy gradient, corrected for how the chances have changed since the games were played.
      const torch::Device device = world.device();
      const torch::Tensor now =
          policy->forward(seen.positions.to(device)).gather(2, seen.actions.to(device));
      const torch::Tensor ratio = (now - seen.log_chances.to(device)).exp().clamp_max(2).squeeze(2);
      const torch::Tensor advantage = seen.returns - seen.returns.mean(1, /*keepdim=*/true);
      engine.backward(-(ratio * advantage.to(device)).sum(), games);
    }
    engine.step();

    score = stretto::sum_metrics(learners, {{"score", score}}).at("score");
    learners.all_reduce(staleness, stretto::Reduction::max);
    if (learners.rank() != 0) continue;
    std::cout << fmt::format("step {}: score {:.6f}, staleness {}\n", step, score,
                             staleness.item<int>())
              << std::flush;
  }
}

void train(stretto::World& world, const Arguments& arguments) {
  const int ranks_with_players = std::max(world.size() / 2, 1);
  const Plan plan{.sharding = arguments.sharding(0),
                  .steps = arguments.count(1, 100),
                  .lead = arguments.count(2, 3),
                  .learners = (world.size() + 1) / 2,
                  .first_with_players = world.size() - ranks_with_players,
                  .players = ranks_with_players * players_per_rank};

  std::vector<std::future<void>> threads;
  auto start = [&](const std::function<void(nn::Sequential)>& role) {
    threads.push_back(std::async(std::launch::async, [&world, role, policy = make_policy()] {
      try {
        role(policy);
      } catch (...) {
        world.actors().fail(std::current_exception());  // Ends the waits of all other threads.
        throw;
      }
    }));
  };

  torch::manual_seed(0);
  if (world.rank() < plan.learners) {
    world.actors().spawn<Inbox>("inbox");
    start([&](nn::Sequential policy) { learn(world, plan, policy); });
  }
  if (world.rank() >= plan.first_with_players) {
    world.actors().spawn<Board>("board");
    const int first = (world.rank() - plan.first_with_players) * players_per_rank;
    for (int player = first; player < first + players_per_rank; ++player) {
      start([&, player](nn::Sequential policy) { play(world, plan, player, policy); });
    }
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    train(world,
          Arguments(argc, argv, 0, 3, "custom_actors [ddp|zero1|zero2|fsdp [STEPS [LEAD]]]"));
  });
}
