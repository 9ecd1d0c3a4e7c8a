#include "tests/actors/simulated_job.hpp"

#include <csignal>

#include "stretto/actors/agent/agent.hpp"

namespace stretto::detail {
using namespace control;

class SimulatedJob::PlayedMachine final : public Machine {
 public:
  explicit PlayedMachine(SimulatedJob& job) : job_(job) {}

  HostFacts facts() const override { return {.cores = 8}; }

  void keep_snapshots(int /*ranks*/) override {}

  Future<Exit> start(Rank rank, Rank /*node*/, const Command& command) override {
    ranks_.push_back(rank);
    job_.ranks[rank].command = command;
    return job_.ranks[rank].exit.future();
  }

  Future<std::string> read(Rank rank, Channel /*channel*/) override {
    return job_.ranks[rank].exit.future().then([](Exit) { return std::string(); });
  }

  void signal(int number) override {
    for (const Rank rank : ranks_) job_.end(rank, {.signal = number});
  }

  void sweep() override { signal(SIGKILL); }
  bool is_empty() const override { return !job_.has_dying_process; }

 private:
  SimulatedJob& job_;
  std::vector<Rank> ranks_;
};

SimulatedJob::SimulatedJob(std::uint64_t seed, const Job& job, bool has_external_ranks)
    : rank_map(job.hosts),
      simulation(seed, rank_map.nodes(), {.max_latency = std::chrono::milliseconds(20)}),
      beat_interval_(beat_interval(job.heartbeat_timeout)) {
  systems_.push_back(make_system(coordinator_node));
  if (has_external_ranks) {
    systems_[0]->spawn<ExternalCoordinator>(coordinator_name, job, std::ref(console), done_);
    external_rank_timeout_ = job.heartbeat_timeout;
    for (Rank rank = 0; rank < rank_map.size(); ++rank) ranks.try_emplace(rank);
    return;
  }
  coordinator_ =
      systems_[0]->spawn<ManagedCoordinator>(coordinator_name, job, std::ref(console), done_);
  for (int host = 0; host < rank_map.hosts(); ++host) {
    Machine& machine = *machines_.emplace_back(std::make_unique<PlayedMachine>(*this));
    systems_.push_back(make_system(RankMap::node_of_agent(host)));
    systems_.back()->spawn<Agent>(agent_name, std::ref(machine), beat_interval_);
  }
  simulation.run_while([this] { return std::ssize(ranks) < rank_map.size(); });
}

SimulatedJob::~SimulatedJob() = default;

std::unique_ptr<System> SimulatedJob::make_system(Rank node) {
  Meter& meter = meters.emplace_back(simulation.fabric(node), traffic);
  return std::make_unique<System>(simulation.loop(node), &meter, node, rank_map.nodes());
}

Future<JoinReply> SimulatedJob::join(Rank rank) {
  Process& process = ranks.at(rank);
  process.system = make_system(rank_map.node_of_rank(rank));
  std::optional<ExternalRankDuties> external_rank;
  if (external_rank_timeout_) {
    external_rank = {*external_rank_timeout_,
                     [&process](const std::string& cause) { process.report += cause; }};
  }
  process.membership = std::make_unique<Membership>(
      *process.system, beat_interval_, [&process] { process.gave_up = true; }, external_rank);
  return process.membership->join(process.profile);
}

void SimulatedJob::join_all() {
  std::vector<Future<>> joins;
  joins.reserve(ranks.size());
  for (const auto& [rank, process] : ranks) joins.push_back(join(rank).done());
  simulation.run_until(when_all(joins));
}

void SimulatedJob::end(Rank rank, Exit exit) {
  Process& process = ranks.at(rank);
  if (process.exit.future().ready()) return;
  if (process.system) simulation.kill(rank_map.node_of_rank(rank));
  process.exit.fulfil(exit);
}

void SimulatedJob::interrupt(int signal) { coordinator_.send(Interrupt{signal}); }

int SimulatedJob::running() const {
  return static_cast<int>(std::ranges::count_if(
      ranks, [](const auto& entry) { return !entry.second.exit.future().ready(); }));
}

}  // namespace stretto::detail
