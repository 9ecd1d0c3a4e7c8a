// The part of ManagedCoordinator for detached jobs, which outlive it. See failover/messages.hpp. To
// a successor, the loss of the last coordinator is a failure of the ranks like any other.
#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/actors/coordinator/managed_coordinator.hpp"

namespace stretto::detail::inline actors {

using namespace control;

namespace {

/// An agent may be one unanswered standby behind those that have voted.
constexpr Duration wait_for_late_agents = hail_timeout + std::chrono::milliseconds(500);
constexpr std::size_t hosts_named = 8;

}  // namespace

void ManagedCoordinator::start_replicating() {
  Replica first = std::move(tenure_.replica);
  first.seat = tenure_.seat;
  replicator_ = spawn<Replicator>(
      replicator_name, job_.heartbeat_timeout, std::move(first),
      Replicator::Source{[this](Replica& replica) { fill(replica); },
                         [this](auto silent) { supervise(step_down(std::move(silent))); }});
}

// Each agent answers the Stop with Idle, once it has come.
void ManagedCoordinator::take_over() {
  printer_.send(Printer::Notice{tenure_.seat.name + " coordinates the job now"});
  for (const int number : state_.busy_agents) {
    state_.liveness.expect(RankMap::node_of_agent(number), wait_for_late_agents);
  }
  for (int number = 0; number < state_.agents.size(); ++number) {
    if (state_.agents.is_starting(number)) lose_agent(number, "was lost with the last coordinator");
  }
  stop_ranks({});
}

void ManagedCoordinator::once_committed(std::function<void()> action) {
  job_.is_detached ? void(replicator_.send(Replicator::Commit{std::move(action)})) : action();
}

Future<> ManagedCoordinator::commit_result() {
  if (!job_.is_detached) return {};
  return replicator_.request(Replicator::Conclude{state_.result.value().status}, while_job_lasts);
}

// The standby on this host comes last, since it is the likeliest to be lost with the coordinator.
void ManagedCoordinator::fill(Replica& replica) const {
  replica.state = state_.for_a_successor();
  replica.uptime = uptime();
  std::vector<HostFacts> facts;
  std::vector<int> numbers;
  for (int number = 0; number < state_.agents.size(); ++number) {
    if (!state_.agents.is_registered(number)) continue;
    facts.push_back(state_.agents.facts()[number]);
    numbers.push_back(number);
  }
  for (const bool is_apart : {true, false}) {
    for (std::size_t index = 0; index < facts.size(); ++index) {
      if (facts[index].is_apart() != is_apart) continue;
      replica.voters.push_back({numbers[index],
                                state_.host_pool.host(numbers[index]),
                                {address_among(facts[index], facts), facts[index].standby_port}});
    }
  }
}

Future<> ManagedCoordinator::step_down(std::vector<std::string> silent_hosts) {
  state_.begin_stopping();
  if (state_.phase != JobPhase::finished) state_.enter(JobPhase::finished);
  if (silent_hosts.size() > hosts_named) {
    silent_hosts.resize(hosts_named);
    silent_hosts.emplace_back("others");
  }
  std::string report = fmt::format(
      "{} has lost touch with most of the job's hosts ({}), and coordinates it no more; it goes on "
      "if most of them can reach each other",
      tenure_.seat.name, fmt::join(silent_hosts, ", "));
  const JobResult result{.status = 1, .report = report, .is_deposed = true};
  state_.result = result;  // A signal may cut the wait for the printer short.
  co_await printer_.request(Printer::Report{std::move(report)}, while_job_lasts);
  done_.fulfil(result);
}

}  // namespace stretto::detail::inline actors
