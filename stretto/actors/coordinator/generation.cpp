#include "stretto/actors/coordinator/generation.hpp"

#include "stretto/launch/hosts/host_setup.hpp"
#include "stretto/launch/rendezvous/external_rank.hpp"

namespace stretto::detail::inline actors {
using namespace control;
namespace {

constexpr const char* absent = "exited without joining the job, and other ranks wait for it";

}  // namespace

std::vector<Start> Generation::start(const Job& job, const std::vector<HostFacts>& facts) {
  std::vector<HostFacts> own;
  own.reserve(rank_map.hosts());
  for (const int agent : rank_map.agents()) own.push_back(facts[agent]);
  Job on_own_hosts = job;
  on_own_hosts.hosts = rank_map.host_list();
  std::vector<HostSetup> setups = set_up_hosts(on_own_hosts, own);

  std::vector<Start> starts(rank_map.hosts());
  for (Rank rank = 0; rank < rank_map.size(); ++rank) {
    const int host = rank_map.host_of(rank);
    const int share = std::max(own[host].cores / on_own_hosts.hosts[host].ranks, 1);
    auto variables = rank_map.variables(rank, job.threads > 0 ? job.threads : share);
    variables["TORCHELASTIC_RESTART_COUNT"] = std::to_string(restarts);
    // For the torch.distributed back end, whose job has a coordinator of its own.
    if (job.heartbeat_timeout != ExternalRank{}.heartbeat_timeout) {
      variables[heartbeat_timeout_variable] = std::to_string(to_seconds(job.heartbeat_timeout));
    }
    const RankAssignment& assignment = starts[host].ranks.emplace_back(RankAssignment{
        rank, rank_map.node_of_rank(rank), std::move(variables), job.independent.contains(rank)});
    if (assignment.is_independent) independent[rank] = {assignment};
  }
  for (int host = 0; host < rank_map.hosts(); ++host) {
    interfaces.push_back(std::move(setups[host].interface));
    starts[host].command = std::move(setups[host].command);
    starts[host].keeps_snapshots = job.snapshot_every.has_value();
    const bool may_restart = job.may_restart() || !independent.empty();
    starts[host].command.restarts_warm &= may_restart;
    if (job.built_in || may_restart) starts[host].freeze_timeout = job.heartbeat_timeout;
  }
  return starts;
}

void Generation::join(Rank rank, Profile profile) {
  joined.insert(rank);
  if (never_joined) blame(*never_joined, absent);
  profile.host = rank_map.name_of(rank_map.host_of(rank));
  join_check.add(rank, std::move(profile));
  if (std::ssize(joined) < rank_map.size()) return;
  if (const auto incompatibility = join_check.incompatibility()) {
    is_incompatible = true;
    root_cause.blame(*incompatibility);
  }
}

bool Generation::pass_barrier() {
  for (const auto& [rank, own] : independent) {
    if (own.is_dismissed) at_barrier.insert(rank);
  }
  if (std::ssize(at_barrier) < rank_map.size() || is_incompatible) return false;
  at_barrier.clear();
  ++barriers_passed;
  return true;
}

IndependentRank* Generation::find_independent(Rank rank) {
  const auto found = independent.find(rank);
  return found == independent.end() ? nullptr : &found->second;
}

void Generation::replace(Rank rank) {
  rank_map.replace(rank);
  joined.erase(rank);
  at_barrier.erase(rank);
  IndependentRank& own = independent.at(rank);
  own.assignment.node = rank_map.node_of_rank(rank);
  own.assignment.variables["TORCHELASTIC_RESTART_COUNT"] =
      std::to_string(restarts + ++own.restarts);
  own.failure.reset();
  own.is_at_fault = false;
  own.awaits_start = true;
}

void Generation::exit(const Exited& event) {
  const bool has_joined = joined.contains(event.rank);
  root_cause.exited(rank_map, event, !has_joined || left.contains(event.rank));
  if (!has_joined && !never_joined) never_joined = event.rank;
  if (never_joined && !joined.empty()) blame(*never_joined, absent);
}

void Generation::disconnect(Rank rank) {
  ++disconnected;
  if (!left.contains(rank) && !independent.contains(rank)) root_cause.dropped(rank_map, rank);
}

void Generation::stop(Rank rank, const Stopped& stop) {
  if (stopped_ranks.empty()) stop_result = {stop.status, stop.report};
  stopped_ranks.insert(rank);
  root_cause.accept_status(stop.status);
}

std::optional<Rank> Generation::late_rank() const {
  if (std::ssize(joined) == rank_map.size()) return std::nullopt;
  Rank late = 0;
  while (joined.contains(late)) ++late;
  return late;
}

std::optional<JobResult> Generation::planned_stop() const {
  const bool is_unanimous = std::ssize(stopped_ranks) == rank_map.size();
  if (is_unanimous || (!stopped_ranks.empty() && !root_cause.is_suspected())) return stop_result;
  return std::nullopt;
}

}  // namespace stretto::detail::inline actors
