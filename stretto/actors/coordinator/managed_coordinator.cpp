#include "stretto/actors/coordinator/managed_coordinator.hpp"

#include <csignal>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stretto::detail::inline actors {
using namespace control;
using namespace std::chrono_literals;
namespace {

constexpr Duration interrupt_grace = 5s;
// After the grace of an interrupt, how long output that nobody reads may hold the launcher.
constexpr Duration interrupt_drain = 3s;

}  // namespace

ManagedCoordinator::ManagedCoordinator(Job job, Console& console, Promise<JobResult> done,
                                       StartAgent start_agent, Tenure tenure)
    : Coordinator(std::move(job), console, std::move(done)),
      start_agent_(std::move(start_agent)),
      tenure_(std::move(tenure)) {
  const Replica& replica = tenure_.replica;
  if (replica.state.empty()) return;
  state_ = JobState::inherited(replica.state,
                               fmt::format("the coordinator on {} was lost", replica.seat.name));
}

bool ManagedCoordinator::is_from_busy_agent() const {
  return state_.busy_agents.contains(agent_at(sender()).value());
}

// Starting a generation.

void ManagedCoordinator::start_ranks() {
  if (!began_) {
    began_ = now() - tenure_.replica.uptime;
    if (job_.is_detached) start_replicating();
    if (job_.has_goodput()) look_around();
    if (state_.is_ending()) return take_over();
  }
  try {
    for (const int number : rank_map().agents()) start_agent(number);
  } catch (const Error& error) {
    state_.begin_stopping();
    // If nothing has been launched yet, the fault is the caller's to report.
    if (!state_.has_run) return done_.fail(std::current_exception());
    return supervise(finish({is_a<UsageError>(std::current_exception()) ? 2 : 1, error.what()}));
  }
  start_if_agents_are_ready();
}

void ManagedCoordinator::start_agent(int number) {
  if (!state_.agents.mark_starting(number)) return;
  state_.liveness.expect(RankMap::node_of_agent(number), job_.launch_options.start_timeout);
  if (start_agent_) start_agent_(number, state_.host_pool.host(number));
}

void ManagedCoordinator::handle(RegisterAgent registration) {
  const int number = agent_at(sender()).value();
  if (state_.agents.is_lost(number)) return tell(number, Evict{});
  state_.agents.register_agent(number, std::move(registration.host));
  follow_hosts();
  start_if_agents_are_ready();
}

void ManagedCoordinator::start_if_agents_are_ready() {
  const std::vector<int>& needed = rank_map().agents();
  if (state_.phase != JobPhase::starting || !state_.agents.are_registered(needed)) return;
  std::vector<Start> starts;
  try {
    starts = generation().start(job_, state_.agents.facts());
  } catch (const UsageError& error) {
    root_cause().blame(error.what(), 2);
    return review();
  }
  state_.enter(JobPhase::running);
  state_.has_run = true;
  for (auto& [rank, own] : generation().independent) own.started_at = now().time_since_epoch();
  state_.busy_agents.insert(needed.begin(), needed.end());
  for (std::size_t host = 0; host < needed.size(); ++host) {
    tell(needed[host], std::move(starts[host]));
  }
  for (int number = 0; number < state_.agents.size(); ++number) {
    if (state_.agents.is_registered(number) && !state_.busy_agents.contains(number) &&
        !is_fallback(number)) {
      tell(number, Standby{});
    }
  }
}

JoinReply ManagedCoordinator::join_reply(Rank rank) {
  const IndependentRank* independent = generation().find_independent(rank);
  const std::optional<Fallback>& before = state_.fallback;
  const bool is_from_disk = before && !outlasts(before->hosts.agents, rank_map().agents());
  return {.position = rank_map().position(rank),
          .stall_timeout = job_.stall_timeout,
          .single_host = rank_map().hosts() == 1,
          .interface = generation().interfaces.at(rank_map().host_of(rank)),
          .restarts = generation().restarts + (independent ? independent->restarts : 0),
          .may_restart = job_.may_restart() || independent != nullptr,
          .snapshot_every = job_.snapshot_every,
          .has_faults = !job_.faults.empty(),
          .independent = {job_.independent.begin(), job_.independent.end()},
          .processes = rank_map().processes(),
          .most_ranks = job_.most_ranks,
          .resized_after = is_from_disk ? before->step : 0,
          .has_goodput = job_.has_goodput(),
          .heartbeat_timeout = job_.heartbeat_timeout};
}

// How the job is doing.

void ManagedCoordinator::handle(Stepped progress) {
  if (!rank_map().rank_at(sender()) || state_.phase == JobPhase::finished) return;
  progress.is_restored ? state_.goodput.restored(progress.step, uptime())
                       : state_.goodput.stepped(progress.step, progress.saving, uptime());
}

void ManagedCoordinator::look_around() {
  if (state_.phase == JobPhase::finished) return;
  follow_hosts();
  // The first status says that the job has started, so a program that cannot be run gets time to
  // fail before it.
  if (state_.has_run && looks_at_ranks_++ > 0) console_.show_status(state_.describe(uptime()));
  next_look_ = after(250ms, [this] { look_around(); });
}

// What agents and the launcher say.

void ManagedCoordinator::handle(NotStarted failure) {
  if (!is_from_busy_agent()) return;
  const Host& host = state_.host_pool.host(agent_at(sender()).value());
  if (host.access != Access::direct) failure.why = fmt::format("on {}: {}", host.name, failure.why);
  root_cause().blame(std::move(failure.why), failure.usage ? 2 : 1);
  review();
}

void ManagedCoordinator::handle(Exited event) {
  if (!is_from_busy_agent()) return;
  state_.liveness.forget(rank_map().node_of_rank(event.rank));
  if (!replace_after(event)) generation().exit(event);
  review();
}

void ManagedCoordinator::handle(Frozen frozen) {
  if (!is_from_busy_agent()) return;
  if (fails_alone(frozen.rank)) return supervise(end_alone(frozen.rank, describe_silence(), {}));
  generation().blame(frozen.rank, describe_silence());
  review();
}

void ManagedCoordinator::handle(Idle /*idle*/) {
  const bool was_busy = state_.busy_agents.erase(agent_at(sender()).value()) != 0;
  if (was_busy && state_.busy_agents.empty()) restart_or_finish();
}

void ManagedCoordinator::handle(AgentExited event) {
  if (job_.is_detached && event.exit.status == agent_gone_status)
    replicator_.send(Replicator::Gone{event.host});
  // An agent that has registered closes its connection only after its ranks are gone, so it counts
  // as lost only then.
  if (state_.agents.is_registered(event.host)) return;
  lose_agent(event.host, "did not start: its command " + describe(event.exit));
}

void ManagedCoordinator::handle(const AgentStderr& output) {
  state_.agents.note_stderr(output.host, output.bytes);
}

// Noticing that a host is lost.

void ManagedCoordinator::on_silence(Rank node, const std::string& what) {
  if (const auto number = agent_at(node)) {
    if (state_.agents.is_registered(*number)) return lose_agent(*number, what);
    return lose_agent(
        *number, state_.agents.describe_late_start(*number, job_.launch_options.start_timeout));
  }
  // When a whole host falls silent, chance decides which of its nodes is overdue first.
  if (const auto rank = rank_map().rank_at(node)) {
    const int number = rank_map().agents()[rank_map().host_of(*rank)];
    if (state_.liveness.is_nearly_overdue(RankMap::node_of_agent(number))) {
      if (!job_.is_detached) return lose_agent(number, what);
      // Its lease may still run, so the next ranks wait until it is overdue itself.
      root_cause().blame(state_.agents.report(number, what));
      return;
    }
    if (fails_alone(*rank)) return supervise(end_alone(*rank, what, {}));
  }
  Coordinator::on_silence(node, what);
}

void ManagedCoordinator::on_disconnect(Rank node, const std::string& reason) {
  if (const auto number = agent_at(node)) return lose_agent(*number, "was lost: " + reason);
  Coordinator::on_disconnect(node, reason);
}

void ManagedCoordinator::lose_agent(int number, const std::string& what) {
  if (state_.phase == JobPhase::finished || state_.agents.is_lost(number)) return;
  // It may only be slow. Then neither it nor its ranks may work on beside their successors.
  if (state_.agents.is_registered(number)) tell(number, Evict{});
  state_.agents.lose(number);
  state_.host_pool.lose(number);
  const HostRoster::Entry* const entry = state_.roster.find(number);
  const bool is_news = entry && (entry->is_usable || entry->failures == 0);
  state_.roster.lose(number, uptime());
  state_.roster.fill(state_.host_pool);
  const bool was_busy = state_.busy_agents.erase(number) != 0;
  const bool is_awaited =
      !generation().has_started() && std::ranges::count(rank_map().agents(), number) != 0;
  if (!was_busy && !is_awaited) {
    if (is_news)
      printer_.send(
          Printer::Notice{state_.agents.report(number, what) + "; it will be tried again"});
    return;
  }

  generation().has_lost_host = true;
  root_cause().blame(state_.agents.report(number, what));
  for (Rank rank = 0; was_busy && rank < rank_map().size(); ++rank) {
    if (rank_map().agents()[rank_map().host_of(rank)] == number) {
      evict(rank_map().node_of_rank(rank));
    }
  }
  state_.busy_agents.empty() ? restart_or_finish() : review();
}

// A wrong result is worse than none, so that slot goes even if the job cannot do without.
void ManagedCoordinator::avoid(const Outage& outage) {
  const bool is_forced = outage.kind == Outage::Kind::wrong_results;
  for (const Rank rank : outage.suspects) {
    const RankPosition place = rank_map().position(rank);
    const Host& host = rank_map().host_list()[place.host];
    const int number = rank_map().agents()[place.host];
    const int slot = host.slots.empty() ? place.local_rank : host.slots[place.local_rank];
    const bool takes_host = outage.kind == Outage::Kind::broken_path;
    HostPool pool = state_.host_pool;
    takes_host ? pool.lose(number) : pool.lose_slot(number, slot);
    if (is_forced && job_.min_ranks == 0) pool.allow_fewer();
    if (!is_forced && !pool.assignment()) continue;
    generation().has_lost_host |= takes_host;
    if (!state_.may_retry(job_, root_cause().result())) return;
    root_cause().reword(
        fmt::format("{}; leaving out {}", outage.report,
                    takes_host ? host.name : fmt::format("slot {} of {}", slot, host.name)));
    if (takes_host) return lose_agent(number, "");
    state_.host_pool = std::move(pool);
    generation().has_lost_slot = true;
    return;
  }
}

// Ending a generation.

void ManagedCoordinator::handle(Interrupt interrupt) {
  const int signal = interrupt.signal;
  const SignalResponse response = state_.interrupt(signal, sender());
  if (response == SignalResponse::ignore) return;
  once_committed([] {});  // A successor must not restart the job.
  if (response == SignalResponse::ask_ranks_to_save) {
    ask_ranks_to_save(signal);
    stop_deadline_ = after(job_.stall_timeout, [this] {
      root_cause().blame(fmt::format("its ranks had not saved after {:g} s; see --stall-timeout",
                                     to_seconds(job_.stall_timeout)));
      review();
    });
    return;
  }
  const Duration grace = response == SignalResponse::stop_with_grace ? interrupt_grace : 0s;
  stop_deadline_ = after(grace + interrupt_drain,
                         [this] { done_.fulfil(state_.result.value_or(root_cause().result())); });
  root_cause().blame(state_.interruption->report, state_.interruption->status);
  stop_ranks({signal == SIGPIPE ? SIGTERM : signal, grace});
}

void ManagedCoordinator::abort_ranks() {
  // Recovery is crash-only: ranks that will be replaced get no time to unwind.
  if (state_.may_retry(job_, root_cause().result())) return stop_ranks({SIGKILL, 0s});
  const bool is_listening = generation().is_listening();
  if (is_listening) send_abort();
  stop_ranks({is_listening ? 0 : SIGTERM, failure_grace});
}

void ManagedCoordinator::stop_ranks(Stop stop) {
  state_.begin_stopping();
  for (const int number : state_.busy_agents) tell(number, stop);
  if (state_.busy_agents.empty()) restart_or_finish();
}

void ManagedCoordinator::restart_or_finish() {
  if (state_.phase == JobPhase::finished) return;
  state_.begin_stopping();
  Conclusion end = state_.conclude(job_);
  if (end.failure) {
    console_.record(failure_event(*end.failure));
    state_.last_failure = end.failure->report;
  }
  if (!end.restart_on) {
    if (end.is_stop) console_.record(stop_event(end.result));
    if (looks_at_ranks_ > 1) console_.show_status(state_.describe(uptime()));
    if (state_.goodput.has_begun) printer_.send(Printer::Notice{state_.goodput.describe(uptime())});
    return supervise(finish(end.result));
  }

  const bool is_resize = end.result.status == 0;
  const std::int64_t step = generation().resized_after.value_or(0);
  if (!is_resize && state_.falls_back()) state_.decline(rank_map().assignment(), uptime());
  state_.goodput.interrupted(is_resize, uptime());
  state_.restart(job_, end.result, std::move(*end.restart_on));
  resize_waits_.reset();
  const std::vector<Host>& hosts = rank_map().host_list();
  console_.record(is_resize ? resize_event(step, hosts)
                            : restart_event(generation().restarts, hosts));
  const std::string how = is_resize ? fmt::format("resizing after step {}; going on", step)
                                    : end.result.report + "; restarting";
  const int ranks = rank_map().size();
  printer_.request(
      Printer::Report{fmt::format("{} on {} rank{}", how, ranks, ranks == 1 ? "" : "s")},
      while_job_lasts);
  begin_generation();
}

}  // namespace stretto::detail::inline actors
