// Test jobs in the simulator: the real coordinator and agents, with processes that are played.
#include <csignal>
#include <deque>
#include <sstream>

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "stretto/actors/agent/agent.hpp"
#include "stretto/actors/coordinator/managed_coordinator.hpp"
#include "stretto/actors/faults/cuttable_link.hpp"
#include "stretto/actors/faults/parse.hpp"
#include "stretto/actors/faults/relay.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/testing/reports.hpp"
#include "stretto/testing/session.hpp"
#include "stretto/testing/simulated_process.hpp"

namespace stretto::detail::inline test_jobs {
using namespace control;
namespace {

constexpr std::int64_t max_processes = 1 << 16;

struct KeptConsole final : Console {
  Future<> print(Channel /*channel*/, std::string text) override {
    output += text;
    return {};
  }
  void log(Rank /*rank*/, std::string /*bytes*/) override {}
  void record(const JobEvent& event) override { events << event.line; }

  std::string output;
  std::stringstream events;
};

/// A System on one of the control nodes.
struct SimulatedControl {
  SimulatedControl(const SimulatedSetting& setting, Rank node)
      : link(setting.simulation.loop(node), setting.control_link(node), setting.link_timeout()),
        system(setting.simulation.loop(node), &link, node, setting.control_nodes) {}

  CuttableLink link;
  System system;
};

class SimulatedHost final : public Machine {
 public:
  SimulatedHost(const SimulatedSetting& setting, Rank node)
      : setting_(setting), control_(setting, node) {
    const auto die = [this, node] {
      setting_.simulation.kill(node);
      sweep();
    };
    control_.system.spawn<Agent>(agent_name, std::ref(*this),
                                 beat_interval(setting.heartbeat_timeout));
    control_.system.spawn<FaultRelay>(fault_relay_name, [this] { control_.link.cut(); }, die);
  }

  HostFacts facts() const override { return {}; }
  void keep_snapshots(int /*ranks*/) override {}
  Future<Exit> start(Rank rank, Rank node, const Command& /*command*/) override {
    if (node >= setting_.control_nodes) {
      throw UsageError(
          "the simulated job has had more failures than its faults and restarts explain");
    }
    running_[rank] = &processes_.emplace_back(setting_, node);
    return running_[rank]->exited();
  }
  Future<std::string> read(Rank rank, Channel /*channel*/) override {
    return running_.at(rank)->exited().then([](Exit) { return std::string(); });
  }
  void signal(int number) override {
    for (const auto& [rank, process] : running_) process->end({.signal = number});
  }
  void kill(Rank rank) override { running_.at(rank)->end({.signal = SIGKILL}); }
  void sweep() override { signal(SIGKILL); }

  TimePoint last_activity() const {
    TimePoint last;
    for (const auto& [rank, process] : running_) last = std::max(last, process->last_activity());
    return last;
  }

  void unwind() {
    for (SimulatedProcess& process : processes_) process.unwind();
  }

 private:
  const SimulatedSetting& setting_;
  std::deque<SimulatedProcess> processes_;
  std::map<Rank, SimulatedProcess*> running_;
  SimulatedControl control_;
};

/// A rank that is a coroutine, in the scope of a real rank's loop.
class CoroutineRank final : public testing::SimulatedRank {
 public:
  explicit CoroutineRank(const World& world)
      : world_(world), runtime_(WorldAccess::rank_context(world)->runtime()) {}

  void run(const std::function<Future<>(SimulatedRank&)>& body) {
    const Future<> done = runtime_.scope().submit([&] { return body(*this); });
    // Heartbeats never end, so without this a deadlock would run for ever.
    for (expect_progress();
         !done.wait_for(std::min(deadline_ - runtime_.now(), runtime_.stall_timeout()));) {
      if (runtime_.now() < deadline_) continue;
      throw TimeoutError(
          fmt::format("it has neither taken a step nor ended in {:g} s of simulated time",
                      to_seconds(runtime_.stall_timeout())));
    }
    done.get();
  }

  Rank rank() const override { return world_.rank(); }
  int size() const override { return world_.size(); }
  int restarts() const override { return world_.restarts(); }
  System& actors() override { return world_.actors(); }

  Future<> step(std::int64_t number) override {
    expect_progress(longest_fault);
    co_await runtime_.reach_async(FaultPoint::step, number);
    expect_progress();
  }

  Future<> sleep(Duration delay) override {
    expect_progress(delay);
    return runtime_.scope().sleep(delay);
  }

 private:
  static constexpr Duration longest_fault = std::chrono::days(12);

  void expect_progress(Duration delay = {}) {
    deadline_ = later(later(runtime_.now(), delay), runtime_.stall_timeout());
  }

  const World& world_;
  RankRuntime& runtime_;
  TimePoint deadline_;
};

Job plan_of(const testing::Job& wanted, std::uint64_t seed) {
  Job job{.hosts = hosts_of(wanted),
          .heartbeat_timeout = wanted.heartbeat_timeout,
          .stall_timeout = wanted.stall_timeout,
          .max_restarts = wanted.max_restarts,
          .min_ranks = wanted.min_ranks,
          .snapshot_every = std::nullopt,
          .independent = {wanted.independent.begin(), wanted.independent.end()}};
  job.faults = parse_faults(wanted.faults, job.hosts, seed);
  if (!wanted.flags.empty()) throw UsageError("a simulation takes no flags");
  if (job.max_restarts < 0 || job.min_ranks < 0 || job.min_ranks > wanted.ranks ||
      job.heartbeat_timeout < std::chrono::milliseconds(100)) {
    throw UsageError(
        "a job needs max_restarts of 0 or more, min_ranks up to its ranks, and a heartbeat_timeout "
        "of 0.1 s or more");
  }
  for (const Fault& fault : job.faults) {
    if (fault.point != FaultPoint::snapshot) continue;
    throw UsageError(
        fmt::format("the fault {} needs launch(): a simulation recovers from checkpoints, and "
                    "takes no snapshots",
                    fault.spec));
  }
  return job;
}

// Each process that the job may ever start has a node of its own.
int count_control_nodes(const testing::Job& job) {
  const std::int64_t failures =
      job.max_restarts + std::ssize(job.faults) + (job.independent.empty() ? 0 : 4);
  const std::int64_t processes = job.ranks * (failures + 1);
  if (processes > max_processes) {
    throw UsageError(
        fmt::format("a simulation starts up to {} ranks, restarts included", max_processes));
  }
  return 1 + job.hosts + static_cast<int>(processes);
}

}  // namespace
}  // namespace stretto::detail::inline test_jobs

namespace stretto::testing {

Report simulate(const Job& job, std::uint64_t seed, const std::function<void(World&)>& body) {
  detail::TestSession::current().use_seed(seed);
  const detail::Job plan = detail::plan_of(job, seed);
  const int nodes = detail::count_control_nodes(job);
  detail::Simulation simulation(seed, 2 * nodes);
  const detail::SimulatedSetting setting{simulation, nodes, job.heartbeat_timeout, body};
  detail::KeptConsole console;
  const Promise<detail::JobResult> done;
  detail::SimulatedControl launcher(setting, detail::control::coordinator_node);
  launcher.system.spawn<detail::ManagedCoordinator>(detail::control::coordinator_name, plan,
                                                    std::ref(console), done);
  std::deque<detail::SimulatedHost> hosts;
  for (int host = 0; host < job.hosts; ++host) {
    hosts.emplace_back(setting, detail::RankMap::node_of_agent(host));
  }

  // Heartbeats never end, so ranks that wait for what has no deadline would run for ever.
  Duration patience = 3 * job.stall_timeout + job.heartbeat_timeout;
  for (const detail::Fault& fault : plan.faults) patience += fault.delay;
  const Future<detail::JobResult> result = done.future();
  for (TimePoint deadline(patience); !result.ready();) {
    simulation.run_while([&] { return !result.ready() && simulation.now() < deadline; });
    for (const auto& host : hosts)
      deadline = std::max(deadline, detail::later(host.last_activity(), patience));
    if (simulation.now() < deadline) continue;
    done.fulfil({1, "no rank has run for a long time"});
    console.output += fmt::format("stretto: no rank has run in {:g} s of simulated time\n",
                                  detail::to_seconds(patience));
  }
  for (auto& host : hosts) host.sweep();
  for (auto& host : hosts) host.unwind();
  return detail::make_report(job, result.get().status, console.output, console.events);
}

Report simulate(const Job& job, std::uint64_t seed,
                const std::function<Future<>(SimulatedRank&)>& body) {
  return simulate(job, seed, [&](World& world) { detail::CoroutineRank(world).run(body); });
}

}  // namespace stretto::testing
