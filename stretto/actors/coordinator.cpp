#include "stretto/actors/coordinator.hpp"

#include <csignal>

#include <fmt/format.h>

#include "stretto/actors/address_book.hpp"
#include "stretto/actors/signal_name.hpp"

namespace stretto::detail {
using namespace control;
using namespace std::chrono_literals;
namespace {

// How long a suspicion waits for the real cause. With the grace, it stays under a second.
constexpr Duration suspicion_delay = 400ms;
constexpr Duration interrupt_grace = 5s;
// After the grace of an interrupt, how long output that nobody reads may hold the launcher.
constexpr Duration interrupt_drain = 3s;

}  // namespace

Coordinator::Coordinator(Job job, Console& console, Promise<JobResult> done)
    : job_(std::move(job)),
      roster_(job_.hosts),
      muster_(job_.hosts),
      console_(console),
      done_(std::move(done)),
      verdict_(roster_, !job_.built_in),
      vigil_(beat_interval(job_.heartbeat_timeout)) {}

void Coordinator::on_start() {
  printer_ = spawn<Printer>(printer_name, console_, job_.built_in);
  spawn<AddressBook>(address_book_name);
  injector_ = spawn<Injector>(injector_name, job_.faults, std::cref(roster_), printer_);
  for (int host = 0; host < roster_.hosts(); ++host) {
    busy_.insert(host);
    vigil_.expect(Roster::node_of_agent(host), job_.reach.start_timeout);
  }
  tick();
}

void Coordinator::handle(Enlist enlist) {
  muster_.enlist(Roster::agent_at(sender()), std::move(enlist.host));
  if (muster_.is_complete() && !ending_) start_ranks();
}

void Coordinator::start_ranks() {
  try {
    setups_ = set_up_hosts(job_, muster_.facts());
  } catch (const UsageError& error) {
    verdict_.blame(error.what(), 2);
    return review();
  }
  Rank rank = 0;
  for (int host = 0; host < roster_.hosts(); ++host) {
    const int ranks = job_.hosts[host].ranks;
    const int cores = muster_.facts()[host].cores;
    const int threads = job_.threads > 0 ? job_.threads : std::max(cores / ranks, 1);
    Start start{.command = setups_[host].command};
    for (; std::ssize(start.ranks) < ranks; ++rank) {
      start.ranks.push_back({rank, roster_.node_of_rank(rank), roster_.variables(rank, threads)});
    }
    find<ToAgent>(Roster::node_of_agent(host), agent_name).send(std::move(start));
  }
}

Future<Welcome> Coordinator::handle(Join /*join*/) {
  const Rank rank = sending_rank();
  // It is about to be stopped. An error from here would be a second report.
  if (ending_) co_await meeting_.future();
  if (joined_.empty()) {
    join_deadline_ = after(job_.stall_timeout, [this] {
      Rank late = 0;
      while (joined_.contains(late)) ++late;
      verdict_.blame(late,
                     fmt::format("has kept the others waiting {:g} s to join; see --stall-timeout",
                                 to_seconds(job_.stall_timeout)));
      review();
    });
  }
  joined_.insert(rank);
  if (all_joined()) join_deadline_ = {};
  review();
  co_await gather();
  co_return Welcome{roster_.placement(rank), job_.stall_timeout, roster_.hosts() == 1,
                    setups_.at(roster_.host_of(rank)).interface};
}

Future<> Coordinator::handle(Meet meet) {
  if (meet.last) left_.insert(sending_rank());
  return gather();
}

Future<> Coordinator::gather() {
  Future<> met = meeting_.future();
  if (++present_ == roster_.size() && !ending_) {
    present_ = 0;
    std::exchange(meeting_, {}).fulfil();
  }
  return met;
}

void Coordinator::handle(Beat /*beat*/) { vigil_.expect(sender(), job_.heartbeat_timeout); }

void Coordinator::tick() {
  const std::string silent = fmt::format("has been silent for {:g} s; see --heartbeat-timeout",
                                         to_seconds(job_.heartbeat_timeout));
  for (const Rank node : vigil_.tick()) {
    if (const auto rank = roster_.rank_at(node)) {
      verdict_.blame(*rank, silent);
    } else {
      const int host = Roster::agent_at(node);
      lose_agent(host, muster_.has(host) ? silent : muster_.lateness(job_.reach.start_timeout));
    }
  }
  review();
  tick_ = after(vigil_.interval(), [this] { tick(); });
}

void Coordinator::handle(NotStarted failure) {
  const Host& host = job_.hosts[Roster::agent_at(sender())];
  if (host.access != Access::direct) failure.why = fmt::format("on {}: {}", host.name, failure.why);
  verdict_.blame(std::move(failure.why), failure.usage ? 2 : 1);
  review();
}

void Coordinator::handle(Exited event) {
  const bool joined = joined_.contains(event.rank);
  vigil_.forget(roster_.node_of_rank(event.rank));
  verdict_.exited(event, !joined || left_.contains(event.rank));
  if (!joined && !absentee_) absentee_ = event.rank;
  review();
}

void Coordinator::handle(Fail failure) {
  verdict_.failed(sending_rank(), failure);
  review();
}

void Coordinator::on_peer_lost(Rank node, const std::string& reason) {
  vigil_.forget(node);
  if (const auto rank = roster_.rank_at(node)) {
    if (!left_.contains(*rank)) verdict_.dropped(*rank);
    review();
  } else {
    lose_agent(Roster::agent_at(node), "was lost: " + reason);
  }
}

void Coordinator::handle(AgentExited event) {
  // One that has enlisted closes its connection only after its ranks are gone: wait for that.
  if (!muster_.has(event.host)) {
    lose_agent(event.host, "did not start: its command " + describe(event.exit));
  }
}

void Coordinator::handle(const AgentSaid& said) { muster_.hear(said.host, said.bytes); }

void Coordinator::handle(Idle /*idle*/) { retire_agent(Roster::agent_at(sender())); }

void Coordinator::lose_agent(int host, const std::string& what) {
  if (!busy_.contains(host)) return;
  verdict_.blame(muster_.report(host, what));
  review();
  retire_agent(host);
}

void Coordinator::retire_agent(int host) {
  if (busy_.erase(host) != 0 && busy_.empty()) supervise(finish());
}

void Coordinator::handle(Interrupt interrupt) {
  // A scheduler signals all processes at once. Only a second signal to the launcher means "now".
  const bool first = interrupted_.empty();
  const bool again = !interrupted_.insert(sender()).second && sender() == coordinator_node;
  if (!first && !again) return;
  verdict_.blame("stopped by " + signal_name(interrupt.signal), status_of_signal(interrupt.signal));
  const Duration grace = ending_ ? 0s : interrupt_grace;
  stop_ranks({interrupt.signal, grace});
  last_deadline_ = after(grace + interrupt_drain, [this] { done_.fulfil(verdict_.result()); });
}

// Acts on whatever has just been learned.
void Coordinator::review() {
  if (ending_) return;
  if (absentee_ && !joined_.empty()) {
    verdict_.blame(*absentee_, "exited without joining the job, and other ranks wait for it");
  }
  if (verdict_.is_settled()) {
    abort();
  } else if (verdict_.suspects() && !suspicion_) {
    suspicion_ = after(suspicion_delay, [this] { abort(); });
  }
}

void Coordinator::abort() {
  if (ending_) return;
  const bool listening = all_joined() && std::ssize(left_) < roster_.size();
  for (Rank rank = 0; listening && rank < roster_.size(); ++rank) {
    find<ToRank>(roster_.node_of_rank(rank), rank_name).send(Abort{verdict_.cause()});
  }
  stop_ranks({listening ? 0 : SIGTERM, failure_grace});
}

void Coordinator::stop_ranks(Stop stop) {
  ending_ = true;
  verdict_.close();
  for (const int host : busy_) find<ToAgent>(Roster::node_of_agent(host), agent_name).send(stop);
  // One that has not come has no ranks, and may never come.
  for (int host = 0; host < roster_.hosts(); ++host) {
    if (!muster_.has(host)) retire_agent(host);
  }
}

Future<> Coordinator::finish() {
  ending_ = true;
  verdict_.close();
  const JobResult result = verdict_.result();
  co_await injector_.request(Injector::Conclude{}, while_job_lasts);
  co_await printer_.request(Printer::Report{result.report}, while_job_lasts);
  done_.fulfil(result);
}

}  // namespace stretto::detail
