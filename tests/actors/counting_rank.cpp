// A trainer without LibTorch, for tests of recovery on real processes: `counting_rank STEPS [ACT]`.
// Its state is a table of numbers, sharded over the ranks, and no layout changes the result.
//
// With the act "hold", the first generation waits after step 5; with "crash", rank 1 is killed
// after each step that is a multiple of 3, and with "stuck" always before step 3. With "heed" it
// steps until a signal comes, and "dawdle" then never leaves.
#include <csignal>
#include <cstdio>
#include <thread>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/actors/rank/rank_runtime.hpp"
#include "stretto/launch/exit_status.hpp"
#include "tests/actors/tally.hpp"

namespace stretto::detail {
namespace {

// Several pieces of a copy, on each of a few ranks.
constexpr std::size_t cells = 1'000'003;

std::atomic<int> caught = 0;

void say(const std::string& line) {
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

void count(RankRuntime& node, std::int64_t steps, const std::string& act) {
  const auto on_loop = [&](auto work) { return node.scope().submit(work).get(); };
  const Rank rank = node.position().rank;
  Tally tally(node.collectives(), node.position(), cells);
  const std::shared_ptr<Snapshots> snapshots = node.snapshots(tally.members());
  if (snapshots) on_loop([&] { return tally.restore(*snapshots); });
  if (rank == 0 && node.restarts() > 0)
    say(fmt::format("from {} on {}", tally.step(), node.position().size));

  const bool heeds = act == "heed" || act == "dawdle";
  if (heeds) {
    for (const int number : {SIGINT, SIGTERM, SIGUSR1}) {
      std::signal(number, [](int signal) { caught = signal; });
    }
    node.handle_stop_signals();
  }
  while (tally.step() < steps) {
    if (act == "stuck" && rank == 1 && tally.step() == 2) raise(SIGKILL);
    const int signal = on_loop([&] { return tally.advance(caught); });
    if (snapshots && on_loop([&] { return tally.save(*snapshots); })) node.committed(tally.step());
    if (act == "crash" && rank == 1 && tally.step() % 3 == 0) raise(SIGKILL);
    const bool holds = act == "hold" && node.restarts() == 0;
    if ((holds || heeds) && tally.step() == 5) say(fmt::format("ready {}", getpid()));
    if (holds && tally.step() == 5) node.system().ended().get();
    if (signal == 0) continue;
    say(fmt::format("saving {}", tally.step()));
    if (act == "dawdle") node.system().ended().get();
    return node.stopped(status_of_signal(signal), "saved on " + signal_name(signal));
  }
  const bool is_right = on_loop([&] { return tally.is_right(); });
  if (rank == 0) say(fmt::format("{} after {}", is_right ? "right" : "wrong", node.restarts()));
}

}  // namespace
}  // namespace stretto::detail

int main(int argc, char** argv) try {
  stretto::detail::RankRuntime node(stretto::DeviceChoice::cpu);
  try {
    stretto::detail::count(node, std::stoll(argv[1]), argc > 2 ? argv[2] : "");
    node.leave();
    return node.exit_status();
  } catch (const std::exception&) {
    if (!node.fail(std::current_exception())) throw;
    return 1;
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
