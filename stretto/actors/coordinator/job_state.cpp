#include "stretto/actors/coordinator/job_state.hpp"

#include <array>
#include <csignal>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/launch/exit_status.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline actors {
namespace {

using enum JobPhase;

constexpr auto transitions = std::to_array<std::pair<JobPhase, JobPhase>>({{starting, running},
                                                                           {starting, stopping},
                                                                           {running, diagnosing},
                                                                           {diagnosing, running},
                                                                           {running, stopping},
                                                                           {diagnosing, stopping},
                                                                           {stopping, starting},
                                                                           {stopping, finished}});

Generation new_generation(const Job& job, HostAssignment hosts, Rank first_node, int restarts) {
  RankMap rank_map(std::move(hosts), first_node);
  const RootCause root_cause(rank_map.size(), /*pass_on_status=*/!job.built_in);
  return {.rank_map = std::move(rank_map), .root_cause = root_cause, .restarts = restarts};
}

}  // namespace

JobState JobState::initial(const Job& job) {
  JobState state{.agents = AgentTable(job.pool()),
                 .host_pool = HostPool(job),
                 .roster = HostRoster::of(job),
                 .retries = Retries(job.max_restarts),
                 .liveness = LivenessTracker(beat_interval(job.heartbeat_timeout))};
  state.generation = new_generation(
      job, state.host_pool.assignment().value(),
      RankMap::node_of_agent(job.is_elastic() ? job.most_agents : state.agents.size()), 0);
  return state;
}

void JobState::enter(JobPhase next) {
  invariant(std::ranges::count(transitions, std::pair(phase, next)) == 1,
            "a job goes from phase to phase only as its table allows");
  phase = next;
  if (next == stopping) generation.root_cause.close();
}

void JobState::begin_stopping() {
  if (!is_ending()) enter(stopping);
}

SignalResponse JobState::interrupt(int signal, Rank node) {
  using enum SignalResponse;
  const bool can_save = signal != SIGQUIT && generation.stops_gracefully && !is_ending();
  // A scheduler signals all processes at once, so only a second signal to the launcher itself is a
  // repeat. A closed terminal or pipe is often the consequence of a first signal, and never counts.
  const bool counts = signal != SIGHUP && signal != SIGPIPE;
  const bool is_repeat =
      counts && !interrupted_nodes.insert(node).second && node == control::coordinator_node;

  if (!interruption) {
    interruption = {status_of_signal(signal), "stopped by " + signal_name(signal)};
    if (can_save) return ask_ranks_to_save;
    return is_ending() ? stop_now : stop_with_grace;
  }
  // Schedulers warn with one signal and then send another, so only the keyboard cuts a save short.
  return is_repeat && (!can_save || signal == SIGINT) ? stop_now : ignore;
}

std::optional<HostAssignment> JobState::falls_back() const {
  if (!fallback || interruption || generation.has_lost_slot) return std::nullopt;
  return survivors_of(fallback->hosts);
}

// An elastic job's state is on its present hosts, so it leaves them only by a resize, whatever its
// hostfile says by now. But a spare may take a lost host's place.
std::optional<HostAssignment> JobState::hosts_after_failure() const {
  std::optional<HostAssignment> next = host_pool.assignment();
  if (!can_resize || generation.has_lost_slot) return next;
  HostAssignment present = generation.rank_map.assignment();
  if (agents.are_registered(present.agents)) return present;
  if (next && outlasts(present.agents, next->agents)) return next;
  std::optional<HostAssignment> survivors = survivors_of(present);
  return survivors ? survivors : next;
}

std::optional<HostAssignment> JobState::survivors_of(const HostAssignment& before) const {
  const auto& [hosts, numbers] = before;
  HostAssignment left;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    if (!agents.is_registered(numbers[host])) continue;
    left.hosts.push_back(hosts[host]);
    left.agents.push_back(numbers[host]);
  }
  if (!outlasts(numbers, left.agents) || !host_pool.allows(count_ranks(left.hosts)))
    return std::nullopt;
  return left;
}

bool JobState::may_retry(const Job& job, const JobResult& failure) const {
  if (falls_back()) return true;
  // Hosts that fail before any rank has run are more likely a mistake than an accident.
  if (!has_run || failure.is_misuse() || generation.is_incompatible) return false;
  if (interruption || !generation.stopped_ranks.empty()) return false;
  if (generation.rank_map.nodes() >= max_nodes - max_ranks) return false;
  // Such a job takes no host back, so this has an end.
  if (job.is_detached && job.max_restarts == 0 && generation.has_lost_host) return true;
  // A spare host that does not start costs no retry, since there are only so many of them.
  return retries.allow(failure) || !generation.has_started();
}

Conclusion JobState::conclude(const Job& job) const {
  if (result) return {.result = *result};
  if (const auto planned = generation.planned_stop()) {
    return {.result = *planned, .is_stop = has_run};
  }
  const JobResult cause = generation.root_cause.result();
  if (cause.status == 0 && generation.resized_after) {
    if (interruption) return {.result = *interruption, .is_stop = true};
    const bool is_whole = agents.are_registered(generation.resize.value().agents);
    if (auto hosts = is_whole ? generation.resize : host_pool.assignment())
      return {.restart_on = std::move(hosts)};
    return {.result = {1, "a host was lost during a resize; " + host_pool.shortage()}};
  }
  if (cause.status == 0) return {.result = cause};

  Conclusion end{.result = cause, .is_stop = has_run && interruption};
  if (cause == interruption) return end;
  if (has_run && !cause.is_misuse()) end.failure = cause;
  end.restart_on = falls_back();
  if (end.restart_on) return end;
  if (may_retry(job, cause)) {
    end.restart_on = hosts_after_failure();
    if (!end.restart_on) end.result.report += "; " + host_pool.shortage();
  } else if (interruption && (job.max_restarts > 0 || generation.stops_gracefully)) {
    // But for the signal the job would have gone on, or saved. It may also be what killed a rank.
    end.result = {interruption->status, interruption->report + ", and " + cause.report};
  } else {
    end.result = retries.give_up(cause);
  }
  return end;
}

void JobState::restart(const Job& job, const JobResult& failure, HostAssignment hosts) {
  enter(starting);
  const bool counts = generation.has_started();
  if (counts && failure.status != 0 && !falls_back() && job.max_restarts > 0)
    retries.spend(failure);
  fallback.reset();
  if (failure.status == 0)
    fallback = {generation.rank_map.assignment(), generation.resized_after.value()};
  generation = new_generation(job, std::move(hosts), generation.rank_map.nodes(),
                              generation.restarts + (counts ? 1 : 0));
}

void JobState::decline(HostAssignment hosts, Duration uptime) {
  constexpr Duration first_pause = std::chrono::seconds(10);
  const int failures = declined && declined->hosts == hosts ? declined->failures + 1 : 0;
  declined = {std::move(hosts), failures, uptime + pause_after(first_pause, failures)};
}

std::string JobState::for_a_successor() const {
  JobState copy = *this;
  copy.generation.join_check = {};
  copy.liveness = LivenessTracker(liveness.interval());
  return wire::encode(copy).bytes;
}

JobState JobState::inherited(const std::string& bytes, const std::string& cause) {
  auto state = wire::decode<JobState>({.bytes = bytes});
  state.generation.root_cause.blame(cause);
  state.generation.root_cause.close();
  state.generation.has_lost_host = true;
  state.phase = stopping;
  state.busy_agents.clear();
  for (int agent = 0; agent < state.agents.size(); ++agent) {
    if (state.agents.is_registered(agent)) state.busy_agents.insert(agent);
  }
  return state;
}

std::string JobState::describe(Duration uptime) const {
  std::vector<std::string> hosts;
  for (const Host& host : generation.rank_map.host_list()) {
    hosts.push_back(fmt::format("{}:{}", host.name, host.ranks));
  }
  std::string text =
      fmt::format("ranks: {} on {}\nrestarts and resizes: {}\n", generation.rank_map.size(),
                  fmt::join(hosts, ", "), generation.restarts);
  for (const HostRoster::Entry& each : roster.entries) {
    if (each.is_offered && !each.is_usable && !is_ending())
      text += fmt::format("waiting for: {}\n", each.host.name);
  }
  if (!last_failure.empty()) text += fmt::format("last failure: {}\n", last_failure);
  if (goodput.has_begun)
    text += fmt::format("step: {}\n{}\n", goodput.step, goodput.describe(uptime));
  return text;
}

}  // namespace stretto::detail::inline actors
