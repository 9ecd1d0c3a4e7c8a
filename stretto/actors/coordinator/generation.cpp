#include "stretto/actors/coordinator/generation.hpp"

namespace stretto::detail {
using namespace control;
namespace {

constexpr const char* absent = "exited without joining the job, and other ranks wait for it";

}  // namespace

Generation::Generation(Job job, std::vector<Host> hosts, const Roster& roster, int restarts)
    : job_(std::move(job)),
      roster_(roster),
      verdict_(roster_, !job_.built_in),
      restarts_(restarts) {
  job_.hosts = std::move(hosts);
}

Generation::~Generation() {
  const auto over = std::make_exception_ptr(Refusal("the job has gone on without this rank"));
  meeting_.fail(over);
  stop_signal_.fail(over);
}

std::vector<Start> Generation::start(const std::vector<HostFacts>& facts) {
  std::vector<HostFacts> own;
  own.reserve(roster_.hosts());
  for (const int agent : roster_.agents()) own.push_back(facts[agent]);
  setups_ = set_up_hosts(job_, own);

  std::vector<Start> starts(roster_.hosts());
  for (Rank rank = 0; rank < roster_.size(); ++rank) {
    const int host = roster_.host_of(rank);
    const int share = std::max(own[host].cores / job_.hosts[host].ranks, 1);
    auto variables = roster_.variables(rank, job_.threads > 0 ? job_.threads : share);
    variables["TORCHELASTIC_RESTART_COUNT"] = std::to_string(restarts_);
    starts[host].ranks.push_back({rank, roster_.node_of_rank(rank), std::move(variables)});
  }
  for (int host = 0; host < roster_.hosts(); ++host) {
    starts[host].command = setups_[host].command;
    starts[host].keeps_snapshots = job_.snapshot_every.has_value();
    if (job_.built_in || job_.max_restarts > 0)
      starts[host].freeze_timeout = job_.heartbeat_timeout;
  }
  return starts;
}

Future<Welcome> Generation::join(Rank rank, Profile profile) {
  // One that is about to be stopped just waits. An error from here would be a second report.
  if (!closed_) joined_.insert(rank);
  if (absentee_) verdict_.blame(*absentee_, absent);
  profile.host = roster_.name_of(roster_.host_of(rank));
  roll_call_.add(rank, std::move(profile));
  if (!closed_ && std::ssize(joined_) == roster_.size()) call_roll();
  return gather().then([this, rank] { return welcome(rank); });
}

void Generation::call_roll() {
  if (const auto objection = roll_call_.objection()) {
    ill_matched_ = true;
    verdict_.blame(*objection);
  }
  if (!job_.guests) return;
  guest_places_ = roll_call_.placements();
  outside_address_ = roll_call_.outside_address();
}

Welcome Generation::welcome(Rank rank) const {
  if (job_.guests) {
    return {.placement = guest_places_[rank],
            .stall_timeout = job_.stall_timeout,
            .single_host = !outside_address_,
            .hub_address = outside_address_.value_or("")};
  }
  return {.placement = roster_.placement(rank),
          .stall_timeout = job_.stall_timeout,
          .single_host = roster_.hosts() == 1,
          .interface = setups_.at(roster_.host_of(rank)).interface,
          .restarts = restarts_,
          .may_restart = job_.max_restarts > 0,
          .snapshot_every = job_.snapshot_every};
}

Future<> Generation::meet(Rank rank, Meet meet) {
  if (meet.last) left_.insert(rank);
  return gather();
}

Future<> Generation::gather() {
  Future<> met = meeting_.future();
  if (++present_ == roster_.size() && !closed_ && !ill_matched_) {
    present_ = 0;
    std::exchange(meeting_, {}).fulfil();
  }
  return met;
}

void Generation::exited(const Exited& event) {
  const bool joined = joined_.contains(event.rank);
  verdict_.exited(event, !joined || left_.contains(event.rank));
  if (!joined && !absentee_) absentee_ = event.rank;
  if (absentee_ && !joined_.empty()) verdict_.blame(*absentee_, absent);
}

void Generation::disconnected(Rank rank) {
  ++disconnected_;
  if (!left_.contains(rank)) verdict_.dropped(rank);
}

std::optional<Rank> Generation::latecomer() const {
  if (std::ssize(joined_) == roster_.size()) return std::nullopt;
  Rank late = 0;
  while (joined_.contains(late)) ++late;
  return late;
}

Future<int> Generation::heed() {
  heeding_ = true;
  return stop_signal_.future();
}

void Generation::stopped(Rank rank, const Stopped& stop) {
  if (stoppers_.empty()) stop_ = {stop.status, stop.report};
  stoppers_.insert(rank);
  verdict_.excuse(stop.status);
}

std::optional<JobResult> Generation::planned_stop() const {
  const bool is_unanimous = std::ssize(stoppers_) == roster_.size();
  if (is_unanimous || (is_stopping() && !verdict_.suspects())) return stop_;
  return std::nullopt;
}

void Generation::close() {
  closed_ = true;
  verdict_.close();
}

}  // namespace stretto::detail
