// A rank for tests on real processes: `test_rank ACT [OTHER_ACT]`. Rank 1 plays OTHER_ACT if given.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/actors/rank/rank_runtime.hpp"

namespace stretto::detail {
namespace {

void say(const std::string& line) {
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

Group everyone(const RankRuntime& node) {
  Group group{std::vector<Rank>(node.position().size)};
  std::iota(group.members.begin(), group.members.end(), 0);
  return group;
}

void barrier(RankRuntime& node) {
  node.scope().submit([&] { return node.collectives().barrier(everyone(node), {}); }).get();
}

// Every rank gives its number, from 1, in each of many elements.
std::int64_t sum_ranks(RankRuntime& node) {
  const Buffer buffer = Buffer::allocate(100'000 * sizeof(std::int64_t));
  const auto values = buffer.as<std::int64_t>();
  std::ranges::fill(values, node.position().rank + 1);
  const auto reduce = [&] {
    return node.collectives().all_reduce(everyone(node), buffer, DType::int64, Reduction::sum, {});
  };
  node.scope().submit(reduce).get();
  if (std::ranges::count(values, values[0]) != std::ssize(values)) throw Error("uneven sums");
  return values[0];
}

void announce(RankRuntime& node) {
  barrier(node);
  say(fmt::format("ready {}", getpid()));
}

void say_place(RankRuntime& node) {
  const auto [rank, size, local_rank, local_size, host] = node.position();
  say(fmt::format("rank {}/{} local {}/{} host {} via {} sum {}", rank, size, local_rank,
                  local_size, host, node.interface(), sum_ranks(node)));
}

class Faulty : public Actor {
  void on_start() override { throw std::runtime_error("out of ideas"); }
};

// Keeps both the user's thread and the loop's from doing anything else.
void hog(RankRuntime& node) {
  node.scope().submit([] { std::this_thread::sleep_for(std::chrono::seconds(5)); }).get();
}

// Ten steps, with a checkpoint after every fourth and a snapshot after every third.
void take_steps(RankRuntime& node) {
  for (int step = 1; step <= 10; ++step) {
    barrier(node);
    if (node.reach(FaultPoint::step, step).nan_gradient) say(fmt::format("nan in {}", step));
    sum_ranks(node);
    if (node.position().rank == 0) say(fmt::format("step {}", step));
    if (step % 3 == 0) node.reach(FaultPoint::snapshot, step);
    if (step % 4 == 0 && node.reach(FaultPoint::checkpoint, step).disk_full) {
      say(fmt::format("disk full in {}", step));
    }
  }
}

// Each rank waits for a byte from the next, which only the last can start.
void pass_on(RankRuntime& node) {
  const Rank rank = node.position().rank;
  const auto move = [&](const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) {
    node.scope()
        .submit([&] { return node.collectives().exchange(everyone(node), sends, receives, {}); })
        .get();
  };
  barrier(node);
  node.reach(FaultPoint::step, 1);
  if (rank + 1 < node.position().size) move({}, {{rank + 1, Buffer::allocate(1)}});
  if (rank > 0) move({{rank - 1, Buffer::allocate(1)}}, {});
}

int count_signal_handlers() {
  int handlers = 0;
  for (int number = 1; number < SIGRTMIN; ++number) {
    struct sigaction action{};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler != SIG_DFL) ++handlers;
  }
  return handlers;
}

void play(RankRuntime& node, const std::string& act) {
  if (act == "sum") return say(fmt::format("sum {}", sum_ranks(node)));
  if (act == "handlers") return say(fmt::format("handlers {}", count_signal_handlers()));
  if (act == "steps") return take_steps(node);
  if (act == "chain") return pass_on(node);
  if (act == "hog") return hog(node);
  if (act == "sleep") return std::this_thread::sleep_for(std::chrono::minutes(10));
  if (act == "place") return say_place(node);
  if (act == "leave") return;
  if (act == "throw") throw std::runtime_error("the disk is on fire");
  if (act == "misuse") throw UsageError("no such file: data.txt");
  if (act == "quit") std::_Exit(0);
  if (act == "actor") node.system().spawn<Faulty>("muse");
  if (act == "spin") {
    announce(node);
    while (true) sum_ranks(node);
  }
  if (act == "idle") {
    sum_ranks(node);
    announce(node);
  }
  node.system().ended().get();
}

int run(const std::vector<std::string>& acts) {
  RankRuntime node(acts.front() == "cuda" ? DeviceChoice::cuda : DeviceChoice::cpu);
  try {
    play(node, node.position().rank == 1 ? acts.back() : acts.front());
    node.leave();
    return 0;
  } catch (const std::exception& error) {
    if (dynamic_cast<const PeerError*>(&error)) say(fmt::format("told: {}", error.what()));
    if (!node.fail(std::current_exception())) throw;
    return 1;
  }
}

}  // namespace
}  // namespace stretto::detail

int main(int argc, char** argv) {
  try {
    return stretto::detail::run({argv + 1, argv + argc});
  } catch (const stretto::detail::Reported&) {
    return 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
