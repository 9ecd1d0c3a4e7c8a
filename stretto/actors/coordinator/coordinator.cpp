#include "stretto/actors/coordinator/coordinator.hpp"

#include <csignal>

#include <fmt/format.h>

#include "stretto/actors/diagnosis/straggler_detector.hpp"
#include "stretto/actors/snapshots/common_step.hpp"
#include "stretto/launch/exit_status.hpp"
#include "stretto/launch/hosts/selection.hpp"

namespace stretto::detail::inline actors {
using namespace control;
using namespace std::chrono_literals;
namespace {

// How long a suspicion waits for the real cause. With the grace, it stays under a second.
constexpr Duration suspicion_delay = 400ms;
constexpr Duration interrupt_grace = 5s;
// After the grace of an interrupt, how long output that nobody reads may hold the launcher.
constexpr Duration interrupt_drain = 3s;

std::string silence(const Job& job) {
  return fmt::format("has been silent for {:g} s; see --heartbeat-timeout",
                     to_seconds(job.heartbeat_timeout));
}

}  // namespace

Coordinator::Coordinator(Job job, Console& console, Promise<JobResult> done, StartAgent start_agent)
    : job_(std::move(job)),
      console_(console),
      done_(std::move(done)),
      start_agent_(std::move(start_agent)),
      agent_table_(job_.pool()),
      host_pool_(job_),
      retries_(job_.max_restarts),
      liveness_tracker_(beat_interval(job_.heartbeat_timeout)),
      rank_map_(job_.hosts) {}

void Coordinator::on_start() {
  printer_ = spawn<Printer>(printer_name, console_, job_.built_in);
  address_book_ = spawn<AddressBook>(address_book_name);
  injector_ = spawn<Injector>(injector_name, job_.faults, std::cref(rank_map_), printer_);
  diagnoser_ = spawn<StallDiagnoser>("investigator", job_.stall_timeout);
  spawn<CommonStep>(common_step_name, std::min<Duration>(job_.stall_timeout / 2, 60s));
  spawn<StragglerDetector>(straggler_detector_name, std::cref(rank_map_), printer_);
  begin(host_pool_.assignment().value(), RankMap::node_of_agent(agent_table_.size()), 0);
  tick();
}

std::optional<int> Coordinator::agent_at(Rank node) const {
  const int number = RankMap::agent_at(node);
  return number >= 0 && number < agent_table_.size() ? std::optional(number) : std::nullopt;
}

Rank Coordinator::sending_rank() const {
  if (const auto rank = rank_map_.rank_at(sender())) return *rank;
  throw Refusal("the job has gone on without this rank");
}

ActorRef<ToAgent> Coordinator::agent(int number) const {
  return find<ToAgent>(RankMap::node_of_agent(number), agent_name);
}

void Coordinator::evict(Rank node) {
  find<Messages<Evict>>(node, agent_at(node) ? agent_name : rank_name).send(Evict{});
}

// Starting a generation.

void Coordinator::begin(HostAssignment assignment, Rank first_node, int restarts) {
  rank_map_ = RankMap(assignment, first_node);
  generation_ =
      std::make_unique<Generation>(job_, std::move(assignment.hosts), rank_map_, restarts);
  join_deadline_.reset();
  suspicion_.reset();
  diagnosis_ = {};
  if (job_.external_ranks) return;
  try {
    for (const int number : rank_map_.agents()) {
      if (!agent_table_.call(number)) continue;
      liveness_tracker_.expect(RankMap::node_of_agent(number), job_.reach.start_timeout);
      if (start_agent_) start_agent_(number);
    }
  } catch (const Error& error) {
    generation_->close();
    // Then nothing has been launched, and the fault is the caller's to report.
    if (!has_run_) return done_.fail(std::current_exception());
    return supervise(finish({is_a<UsageError>(std::current_exception()) ? 2 : 1, error.what()}));
  }
  start_ranks();
}

void Coordinator::handle(RegisterAgent register_agent) {
  const int number = agent_at(sender()).value();
  if (agent_table_.is_lost(number)) return evict(sender());
  agent_table_.register_agent(number, std::move(register_agent.host));
  start_ranks();
}

void Coordinator::start_ranks() {
  const std::vector<int>& agents = rank_map_.agents();
  if (generation_->has_started() || generation_->is_closed() || !agent_table_.has_all(agents))
    return;
  std::vector<Start> starts;
  try {
    starts = generation_->start(agent_table_.facts());
  } catch (const UsageError& error) {
    root_cause().blame(error.what(), 2);
    return review();
  }
  has_run_ = true;
  busy_.insert(agents.begin(), agents.end());
  for (std::size_t host = 0; host < agents.size(); ++host) {
    agent(agents[host]).send(std::move(starts[host]));
  }
  for (int number = 0; number < agent_table_.size(); ++number) {
    if (agent_table_.has(number) && !busy_.contains(number)) agent(number).send(Standby{});
  }
}

// What ranks say.

Future<JoinReply> Coordinator::handle(Join join) {
  if (job_.external_ranks) rank_map_.rename(sending_rank(), join.profile.host);
  Future<JoinReply> join_reply = generation_->join(sending_rank(), std::move(join.profile));
  if (!join_deadline_) {
    join_deadline_ = after(job_.stall_timeout, [this] {
      const std::optional<Rank> late = generation_->latecomer();
      if (!late) return;
      root_cause().blame(
          *late, fmt::format("has kept the others waiting {:g} s to join; see --stall-timeout",
                             to_seconds(job_.stall_timeout)));
      review();
    });
  }
  review();
  return join_reply;
}

Future<> Coordinator::handle(JobBarrier barrier) {
  return generation_->barrier(sending_rank(), barrier);
}

Future<> Coordinator::handle(Fail failure) {
  if (root_cause().failed(sending_rank(), failure) && failure.blame == Blame::stall) {
    supervise(diagnose(std::nullopt));
  }
  review();
  return diagnosis_;
}

void Coordinator::handle(Committed progress) {
  if (rank_map_.rank_at(sender())) retries_.committed(progress.step);
}

Future<int> Coordinator::handle(AwaitStopSignal /*heed*/) {
  sending_rank();
  return generation_->await_stop_signal();
}

void Coordinator::handle(const Stopped& stop) { generation_->stopped(sending_rank(), stop); }

// What agents and the launcher say.

void Coordinator::handle(NotStarted failure) {
  const int number = agent_at(sender()).value();
  if (!busy_.contains(number)) return;
  const Host& host = job_.pool()[number];
  if (host.access != Access::direct) failure.why = fmt::format("on {}: {}", host.name, failure.why);
  root_cause().blame(std::move(failure.why), failure.usage ? 2 : 1);
  review();
}

void Coordinator::handle(Exited event) {
  if (!busy_.contains(agent_at(sender()).value())) return;
  liveness_tracker_.forget(rank_map_.node_of_rank(event.rank));
  generation_->exited(event);
  review();
}

void Coordinator::handle(Frozen frozen) {
  if (!busy_.contains(agent_at(sender()).value())) return;
  root_cause().blame(frozen.rank, silence(job_));
  review();
}

void Coordinator::handle(Idle /*idle*/) {
  if (busy_.erase(agent_at(sender()).value()) != 0 && busy_.empty()) conclude();
}

void Coordinator::handle(AgentExited event) {
  // One that has enlisted closes its connection only after its ranks are gone: wait for that.
  if (!agent_table_.has(event.host)) {
    lose_agent(event.host, "did not start: its command " + describe(event.exit));
  }
}

void Coordinator::handle(const AgentStderr& said) { agent_table_.hear(said.host, said.bytes); }

// Watching.

void Coordinator::handle(Beat beat) {
  if (!agent_at(sender()) && !rank_map_.rank_at(sender())) return evict(sender());
  liveness_tracker_.expect(sender(), job_.heartbeat_timeout);
  if (job_.external_ranks) find<ToRank>(sender(), rank_name).send(beat);
}

void Coordinator::tick() {
  const std::string silent = silence(job_);
  for (const Rank node : liveness_tracker_.tick()) {
    if (const auto rank = rank_map_.rank_at(node)) blame_silence(*rank, silent);
    if (const auto number = agent_at(node)) {
      const Duration patience = job_.reach.start_timeout;
      lose_agent(*number,
                 agent_table_.has(*number) ? silent : agent_table_.lateness(*number, patience));
    }
  }
  review();
  tick_ = after(liveness_tracker_.interval(), [this] { tick(); });
}

// When a whole host falls silent, chance decides which of its nodes is overdue first.
void Coordinator::blame_silence(Rank rank, const std::string& what) {
  if (!job_.external_ranks) {
    const int number = rank_map_.agents()[rank_map_.host_of(rank)];
    if (liveness_tracker_.is_fading(RankMap::node_of_agent(number)))
      return lose_agent(number, what);
  }
  if (root_cause().blame(rank, what)) supervise(diagnose(rank));
}

Future<> Coordinator::diagnose(std::optional<Rank> silent) {
  if (generation_->is_closed()) co_return;
  StallDiagnoser::Diagnose query{
      .rank_map = rank_map_, .report = root_cause().cause(), .silent = silent};
  for (Rank rank = 0; rank < rank_map_.size(); ++rank) {
    if (!liveness_tracker_.is_fading(rank_map_.node_of_rank(rank)))
      query.responsive_ranks.push_back(rank);
  }
  const Promise<> over;
  diagnosis_ = over.future();
  const int nodes = rank_map_.nodes();
  std::string report = co_await diagnoser_.request(std::move(query), while_job_lasts);
  over.fulfil();
  if (rank_map_.nodes() != nodes) co_return;  // The next generation has begun.
  root_cause().reword(std::move(report));
  review();
}

void Coordinator::on_peer_lost(Rank node, const std::string& reason) {
  liveness_tracker_.forget(node);
  if (const auto number = agent_at(node)) return lose_agent(*number, "was lost: " + reason);
  if (const auto rank = rank_map_.rank_at(node)) {
    if (job_.external_ranks && !generation_->has_joined(*rank)) {
      root_cause().blame(*rank, "did not join: " + reason);
    }
    generation_->disconnected(*rank);
  }
  review();
  if (!job_.external_ranks) return;
  // No agent will say how an external rank ended, and its launcher is about to kill this process.
  if (root_cause().suspects()) abort();
  if (generation_->is_deserted() && !result_) {
    supervise(finish(generation_->planned_stop().value_or(JobResult{})));
  }
}

void Coordinator::lose_agent(int number, const std::string& what) {
  if (result_ || agent_table_.is_lost(number)) return;
  // It may only be slow. Then neither it nor its ranks may work on beside their successors.
  if (agent_table_.has(number)) evict(RankMap::node_of_agent(number));
  agent_table_.lose(number);
  host_pool_.lose(number);
  const bool was_busy = busy_.erase(number) != 0;
  const bool is_awaited =
      !generation_->has_started() && std::ranges::count(rank_map_.agents(), number) != 0;
  if (!was_busy && !is_awaited) return;

  root_cause().blame(agent_table_.report(number, what));
  for (Rank rank = 0; was_busy && rank < rank_map_.size(); ++rank) {
    if (rank_map_.agents()[rank_map_.host_of(rank)] == number) evict(rank_map_.node_of_rank(rank));
  }
  busy_.empty() ? conclude() : review();
}

// Ending a generation.

void Coordinator::handle(Interrupt interrupt) {
  const int signal = interrupt.signal;
  const bool is_graceful =
      signal != SIGQUIT && generation_->stops_gracefully() && !generation_->is_closed();
  // A scheduler signals all processes at once. Only a second signal to the launcher means "now",
  // and while ranks save, only one from the keyboard: schedulers warn with one, then send another.
  // A closed terminal or pipe is often the consequence of a first one.
  const bool again = signal != SIGHUP && signal != SIGPIPE &&
                     !interrupted_.insert(sender()).second && sender() == coordinator_node;
  if (interruption_ && (!again || (is_graceful && signal != SIGINT))) return;

  const bool first = !interruption_;
  if (first) interruption_ = {status_of_signal(signal), "stopped by " + signal_name(signal)};
  if (first && is_graceful) {
    generation_->ask_to_stop(signal);
    stop_deadline_ = after(job_.stall_timeout, [this] {
      root_cause().blame(fmt::format("its ranks had not saved after {:g} s; see --stall-timeout",
                                     to_seconds(job_.stall_timeout)));
      review();
    });
    return;
  }
  const Duration grace = first && !generation_->is_closed() ? interrupt_grace : 0s;
  stop_deadline_ = after(grace + interrupt_drain,
                         [this] { done_.fulfil(result_.value_or(root_cause().result())); });
  root_cause().blame(interruption_->report, interruption_->status);
  stop_ranks({signal == SIGPIPE ? SIGTERM : signal, grace});
}

// Acts on whatever has just been learned.
void Coordinator::review() {
  if (generation_->is_closed()) return;
  if (root_cause().is_settled()) {
    abort();
  } else if (root_cause().suspects() && !suspicion_) {
    suspicion_ = after(suspicion_delay, [this] { abort(); });
  }
}

void Coordinator::abort() {
  if (generation_->is_closed() || !diagnosis_.ready()) return;
  if (job_.external_ranks) return supervise(abort_external_ranks());
  if (may_retry(root_cause().result())) return stop_ranks({SIGKILL, 0s});
  const bool listening = generation_->is_listening();
  for (Rank rank = 0; listening && rank < rank_map_.size(); ++rank) {
    find<ToRank>(rank_map_.node_of_rank(rank), rank_name).send(Abort{root_cause().cause()});
  }
  stop_ranks({listening ? 0 : SIGTERM, failure_grace});
}

// The report comes first, since the launcher kills this process as soon as one rank has exited.
Future<> Coordinator::abort_external_ranks() {
  generation_->close();
  co_await printer_.request(Printer::Report{root_cause().result().report}, while_job_lasts);
  for (Rank rank = 0; rank < rank_map_.size(); ++rank) {
    find<ToRank>(rank_map_.node_of_rank(rank), rank_name).send(Abort{root_cause().cause()});
  }
}

void Coordinator::stop_ranks(Stop stop) {
  generation_->close();
  for (const int number : busy_) agent(number).send(stop);
  if (busy_.empty()) conclude();
}

// Hosts that fail before any rank has run are more likely a mistake than an accident. A spare that
// does not start costs no retry: there are only so many.
bool Coordinator::may_retry(const JobResult& failure) const {
  if (!has_run_ || interruption_ || generation_->is_stopping() || failure.is_misuse()) return false;
  if (generation_->is_incompatible()) return false;
  return rank_map_.nodes() < max_nodes - max_ranks &&
         (retries_.allow(failure) || !generation_->has_started());
}

// No rank of this generation is left on any host that answers.
void Coordinator::conclude() {
  if (result_) return;
  generation_->close();
  const std::optional<JobResult> planned = generation_->planned_stop();
  JobResult result = planned.value_or(root_cause().result());
  if (result.status == 0 && !planned) return supervise(finish(result));

  const bool is_failure = !planned && result != interruption_;
  if (is_failure && has_run_ && !result.is_misuse()) console_.record(failure_event(result));
  if (is_failure && may_retry(result)) {
    if (std::optional<HostAssignment> assignment = host_pool_.assignment())
      return restart(result, std::move(*assignment));
    result.report += "; " + host_pool_.shortage();
  } else if (is_failure && interruption_ &&
             (job_.max_restarts > 0 || generation_->stops_gracefully())) {
    // But for the signal the job would have gone on, or saved. It may also be what killed a rank.
    result = {interruption_->status, interruption_->report + ", and " + result.report};
  } else if (is_failure) {
    result = retries_.give_up(result);
  }
  if (has_run_ && (planned || interruption_)) console_.record(stop_event(result));
  supervise(finish(result));
}

void Coordinator::restart(const JobResult& failure, HostAssignment assignment) {
  const bool counts = generation_->has_started();
  if (counts) retries_.spend(failure);
  const int restarts = generation_->restarts() + (counts ? 1 : 0);
  const int ranks = count_ranks(assignment.hosts);
  console_.record(restart_event(restarts, assignment.hosts));
  printer_.request(Printer::Report{fmt::format("{}; restarting on {} rank{}", failure.report, ranks,
                                               ranks == 1 ? "" : "s")},
                   while_job_lasts);
  const Rank first_node = rank_map_.nodes();
  address_book_.send(AddressBook::Forget{first_node});
  begin(std::move(assignment), first_node, restarts);
}

Future<> Coordinator::finish(JobResult result) {
  result_ = result;
  co_await injector_.request(Injector::Conclude{}, while_job_lasts);
  co_await printer_.request(Printer::Report{result.report}, while_job_lasts);
  done_.fulfil(result);
}

}  // namespace stretto::detail::inline actors
