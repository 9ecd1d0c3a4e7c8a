#include "stretto/actors/coordinator/coordinator.hpp"

#include <fmt/format.h>

#include "stretto/actors/diagnosis/straggler_detector.hpp"
#include "stretto/actors/snapshots/common_step.hpp"

namespace stretto::detail::inline actors {
using namespace control;
using namespace std::chrono_literals;
namespace {

// How long a suspicion waits for the real cause. With failure_grace, it stays under a second.
constexpr Duration suspicion_delay = 400ms;
constexpr const char* replaced_rank = "the job has gone on without this rank";

}  // namespace

Coordinator::OpenWaits::~OpenWaits() {
  const auto refusal = std::make_exception_ptr(Refusal(replaced_rank));
  barrier.fail(refusal);
  stop_signal.fail(refusal);
}

Coordinator::Coordinator(Job job, Console& console, Promise<JobResult> done)
    : job_(std::move(job)),
      console_(console),
      done_(std::move(done)),
      state_(JobState::initial(job_)) {}

void Coordinator::on_start() {
  printer_ = spawn<Printer>(printer_name, console_, job_.built_in);
  address_book_ = spawn<AddressBook>(address_book_name);
  injector_ = spawn<Injector>(injector_name, job_.faults, std::cref(rank_map()),
                              std::ref(state_.fired_faults), printer_);
  diagnoser_ = spawn<StallDiagnoser>("stall diagnoser", job_.stall_timeout);
  spawn<CommonStep>(common_step_name, std::min<Duration>(job_.stall_timeout / 2, 60s));
  spawn<StragglerDetector>(straggler_detector_name, std::cref(rank_map()), printer_);
  spawn<OutageDetector>(outage_detector_name, std::cref(rank_map()), job_.heartbeat_timeout,
                        [this](const Outage& outage) { on_outage(outage); });
  begin_generation();
  tick();
}

void Coordinator::begin_generation() {
  waits_ = std::make_unique<OpenWaits>();
  address_book_.send(AddressBook::Forget{rank_map().first_node()});
  start_ranks();
}

std::optional<int> Coordinator::agent_at(Rank node) const {
  const int number = RankMap::agent_at(node);
  return number >= 0 && number < state_.agents.size() ? std::optional(number) : std::nullopt;
}

Rank Coordinator::sending_rank() const {
  if (const auto rank = rank_map().rank_at(sender())) return *rank;
  throw Refusal(replaced_rank);
}

void Coordinator::evict(Rank node) { find<ToRank>(node, rank_name).send(Evict{}); }

// What ranks say.

Future<JoinReply> Coordinator::handle(Join join) {
  const Rank rank = sending_rank();
  if (!state_.is_ending()) generation().join(rank, std::move(join.profile));
  // An independent rank that has been restarted joins a job that is under way.
  if (generation().barriers_passed > 0) return make_ready_future(join_reply(rank));
  Future<JoinReply> reply = wait_at_barrier(rank).then([this, rank] { return join_reply(rank); });
  if (!waits_->join_deadline) {
    waits_->join_deadline = after(job_.stall_timeout, [this] {
      const std::optional<Rank> late = generation().late_rank();
      if (!late || generation().barriers_passed > 0) return;
      generation().blame(
          *late, fmt::format("has kept the others waiting {:g} s to join; see --stall-timeout",
                             to_seconds(job_.stall_timeout)));
      review();
    });
  }
  review();
  return reply;
}

Future<> Coordinator::handle(JobBarrier barrier) {
  const Rank rank = sending_rank();
  if (barrier.last) generation().left.insert(rank);
  return wait_at_barrier(rank);
}

// A rank that is about to be stopped just waits. An error from here would be a second report.
Future<> Coordinator::wait_at_barrier(Rank rank) {
  Future<> passed = waits_->barrier.future();
  generation().at_barrier.insert(rank);
  open_barrier();
  return passed;
}

void Coordinator::open_barrier() {
  if (!state_.is_ending() && generation().pass_barrier())
    std::exchange(waits_->barrier, {}).fulfil();
}

Future<> Coordinator::handle(Fail failure) {
  const Rank rank = sending_rank();
  if (failure.culprit) {
    on_outage(
        {.kind = Outage::Kind::wrong_results,
         .report = fmt::format("{} {}", rank_map().describe(*failure.culprit), failure.message),
         .suspects = {*failure.culprit}});
    return {};
  }
  if (root_cause().failed(rank_map(), rank, failure) && failure.blame == Blame::stall) {
    supervise(diagnose(std::nullopt, failure.own_timeout));
  }
  review();
  return waits_->diagnosis;
}

void Coordinator::handle(Committed progress) {
  if (rank_map().rank_at(sender())) state_.retries.committed(progress.step);
}

Future<int> Coordinator::handle(AwaitStopSignal /*request*/) {
  sending_rank();
  generation().stops_gracefully = true;
  return waits_->stop_signal.future();
}

void Coordinator::handle(const Stopped& stop) { generation().stop(sending_rank(), stop); }

// Noticing that a rank is lost.

void Coordinator::handle(Beat /*beat*/) {
  if (!agent_at(sender()) && !rank_map().rank_at(sender())) return evict(sender());
  state_.liveness.expect(sender(), job_.heartbeat_timeout);
}

void Coordinator::tick() {
  for (const Rank node : state_.liveness.tick()) on_silence(node, describe_silence());
  review();
  tick_ = after(state_.liveness.interval(), [this] { tick(); });
}

void Coordinator::on_outage(const Outage& outage) {
  if (state_.is_ending() || !root_cause().blame(outage.report)) return;
  avoid(outage);
  review();
}

std::string Coordinator::describe_silence() const {
  return fmt::format("has been silent for {:g} s; see --heartbeat-timeout",
                     to_seconds(job_.heartbeat_timeout));
}

void Coordinator::on_silence(Rank node, const std::string& what) {
  const std::optional<Rank> rank = rank_map().rank_at(node);
  if (rank && generation().blame(*rank, what)) supervise(diagnose(rank));
}

void Coordinator::on_peer_lost(Rank node, const std::string& reason) {
  state_.liveness.forget(node);
  on_disconnect(node, reason);
}

void Coordinator::on_disconnect(Rank node, const std::string& /*reason*/) {
  if (const auto rank = rank_map().rank_at(node)) generation().disconnect(*rank);
  review();
}

Future<> Coordinator::diagnose(std::optional<Rank> silent, std::optional<Duration> own_timeout) {
  if (state_.phase != JobPhase::running) co_return;
  state_.enter(JobPhase::diagnosing);
  StallDiagnoser::Diagnose query{.rank_map = rank_map(),
                                 .report = root_cause().text(),
                                 .silent = silent,
                                 .own_timeout = own_timeout};
  for (Rank rank = 0; rank < rank_map().size(); ++rank) {
    if (state_.liveness.is_nearly_overdue(rank_map().node_of_rank(rank))) continue;
    query.responsive_ranks.push_back(rank);
  }
  const Promise<> over;
  waits_->diagnosis = over.future();
  const Rank first_node = rank_map().first_node();
  std::string report = co_await diagnoser_.request(std::move(query), while_job_lasts);
  over.fulfil();
  if (rank_map().first_node() != first_node) co_return;  // The next generation has begun.
  if (state_.phase == JobPhase::diagnosing) state_.enter(JobPhase::running);
  root_cause().reword(std::move(report));
  review();
}

// Ending the ranks.

void Coordinator::review() {
  if (state_.is_ending()) return;
  if (root_cause().is_settled()) {
    abort();
  } else if (root_cause().is_suspected() && !waits_->suspicion) {
    waits_->suspicion = after(suspicion_delay, [this] { abort(); });
  }
}

void Coordinator::abort() {
  if (!state_.is_ending() && state_.phase != JobPhase::diagnosing) abort_ranks();
}

void Coordinator::send_abort() {
  for (Rank rank = 0; rank < rank_map().size(); ++rank) {
    find<ToRank>(rank_map().node_of_rank(rank), rank_name).send(Abort{root_cause().text()});
  }
}

Future<> Coordinator::finish(JobResult result) {
  state_.begin_stopping();
  state_.enter(JobPhase::finished);
  state_.result = result;
  co_await commit_result();
  co_await injector_.request(Injector::Conclude{}, while_job_lasts);
  co_await printer_.request(Printer::Report{result.report}, while_job_lasts);
  done_.fulfil(result);
}

}  // namespace stretto::detail::inline actors
