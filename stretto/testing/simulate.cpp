// Test jobs in the simulator: the real coordinator and agents, with processes that are played.
#include <csignal>
#include <deque>
#include <sstream>

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "stretto/actors/agent/agent.hpp"
#include "stretto/actors/coordinator/managed_coordinator.hpp"
#include "stretto/actors/faults/parse.hpp"
#include "stretto/actors/faults/relay.hpp"
#include "stretto/testing/reports.hpp"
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

class SimulatedHost final : public Machine {
 public:
  SimulatedHost(const SimulatedSetting& setting, Rank node)
      : setting_(setting), control_(setting, node) {
    const auto die = [this, node] {
      setting_.simulation.kill(node);
      sweep();
    };
    control_.system.spawn<Agent>(agent_name, std::ref(*this),
                                 beat_interval(setting.heartbeat_timeout), Promise<>());
    control_.system.spawn<FaultRelay>(fault_relay_name, [this] { control_.link.cut(); }, die);
  }

  HostFacts facts() const override { return {}; }
  void keep_snapshots(int /*ranks*/) override {}
  Future<Exit> start(Rank rank, Rank node, const Command& /*command*/) override {
    running_[rank] = &processes_.emplace_back(setting_, node);
    return running_[rank]->exited();
  }
  Future<std::string> read(Rank rank, Channel /*channel*/) override {
    return running_.at(rank)->exited().then([](Exit) { return std::string(); });
  }
  void signal(int number) override {
    for (const auto& [rank, process] : running_) process->end({.signal = number});
  }
  void sweep() override { signal(SIGKILL); }

 private:
  const SimulatedSetting& setting_;
  std::deque<SimulatedProcess> processes_;
  std::map<Rank, SimulatedProcess*> running_;
  SimulatedControl control_;
};

Job plan_of(const testing::Job& wanted) {
  Job job{.hosts = hosts_of(wanted), .heartbeat_timeout = wanted.heartbeat_timeout};
  job.max_restarts = wanted.max_restarts;
  job.min_ranks = wanted.min_ranks;
  job.faults = parse_faults(wanted.faults, job.hosts);
  if (!wanted.flags.empty()) throw UsageError("a simulation takes no flags");
  if (job.max_restarts < 0 || job.min_ranks < 0 || job.min_ranks > wanted.ranks ||
      job.heartbeat_timeout < std::chrono::milliseconds(100)) {
    throw UsageError(
        "a job needs max_restarts of 0 or more, min_ranks up to its ranks, and a heartbeat_timeout "
        "of 0.1 s or more");
  }
  for (const Fault& fault : job.faults) {
    if (fault.point == FaultPoint::step && fault.kind != FaultKind::nan) continue;
    throw UsageError(fmt::format(
        "the fault {} needs launch(): a simulation has no gradients or saves", fault.spec));
  }
  return job;
}

// Each process that the job may ever start has a node of its own.
int count_control_nodes(const testing::Job& job) {
  const std::int64_t processes = std::int64_t{job.ranks} * (std::int64_t{job.max_restarts} + 1);
  if (processes > max_processes) {
    throw UsageError(
        fmt::format("a simulation starts up to {} ranks, restarts included", max_processes));
  }
  return 1 + job.hosts + static_cast<int>(processes);
}

}  // namespace
}  // namespace stretto::detail::inline test_jobs

namespace stretto::testing {

Report simulate(const Job& job, std::uint64_t seed,
                const std::function<Future<>(SimulatedRank&)>& body) {
  SCOPED_TRACE(fmt::format("in the simulation with seed {}", seed));
  const detail::Job plan = detail::plan_of(job);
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
  const int status = simulation.run_until(done.future()).status;
  return detail::make_report(job, status, console.output, console.events);
}

}  // namespace stretto::testing
