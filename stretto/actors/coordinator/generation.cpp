#include "stretto/actors/coordinator/generation.hpp"

namespace stretto::detail::inline actors {
using namespace control;
namespace {

constexpr const char* absent = "exited without joining the job, and other ranks wait for it";

}  // namespace

Generation::Generation(Job job, std::vector<Host> hosts, const RankMap& rank_map, int restarts)
    : job_(std::move(job)),
      rank_map_(rank_map),
      root_cause_(rank_map_, !job_.built_in),
      restarts_(restarts) {
  job_.hosts = std::move(hosts);
}

Generation::~Generation() {
  const auto over = std::make_exception_ptr(Refusal("the job has gone on without this rank"));
  barrier_.fail(over);
  stop_signal_.fail(over);
}

std::vector<Start> Generation::start(const std::vector<HostFacts>& facts) {
  std::vector<HostFacts> own;
  own.reserve(rank_map_.hosts());
  for (const int agent : rank_map_.agents()) own.push_back(facts[agent]);
  setups_ = set_up_hosts(job_, own);

  std::vector<Start> starts(rank_map_.hosts());
  for (Rank rank = 0; rank < rank_map_.size(); ++rank) {
    const int host = rank_map_.host_of(rank);
    const int share = std::max(own[host].cores / job_.hosts[host].ranks, 1);
    auto variables = rank_map_.variables(rank, job_.threads > 0 ? job_.threads : share);
    variables["TORCHELASTIC_RESTART_COUNT"] = std::to_string(restarts_);
    starts[host].ranks.push_back({rank, rank_map_.node_of_rank(rank), std::move(variables)});
  }
  for (int host = 0; host < rank_map_.hosts(); ++host) {
    starts[host].command = setups_[host].command;
    starts[host].keeps_snapshots = job_.snapshot_every.has_value();
    if (job_.built_in || job_.max_restarts > 0)
      starts[host].freeze_timeout = job_.heartbeat_timeout;
  }
  return starts;
}

Future<JoinReply> Generation::join(Rank rank, Profile profile) {
  // One that is about to be stopped just waits. An error from here would be a second report.
  if (!closed_) joined_.insert(rank);
  if (absentee_) root_cause_.blame(*absentee_, absent);
  profile.host = rank_map_.name_of(rank_map_.host_of(rank));
  join_check_.add(rank, std::move(profile));
  if (!closed_ && std::ssize(joined_) == rank_map_.size()) check_joined_ranks();
  return gather().then([this, rank] { return join_reply(rank); });
}

void Generation::check_joined_ranks() {
  if (const auto objection = join_check_.objection()) {
    incompatible_ = true;
    root_cause_.blame(*objection);
  }
  if (!job_.external_ranks) return;
  external_rank_places_ = join_check_.positions();
  outside_address_ = join_check_.outside_address();
}

JoinReply Generation::join_reply(Rank rank) const {
  if (job_.external_ranks) {
    return {.position = external_rank_places_[rank],
            .stall_timeout = job_.stall_timeout,
            .single_host = !outside_address_,
            .hub_address = outside_address_.value_or("")};
  }
  return {.position = rank_map_.position(rank),
          .stall_timeout = job_.stall_timeout,
          .single_host = rank_map_.hosts() == 1,
          .interface = setups_.at(rank_map_.host_of(rank)).interface,
          .restarts = restarts_,
          .may_restart = job_.max_restarts > 0,
          .snapshot_every = job_.snapshot_every};
}

Future<> Generation::barrier(Rank rank, JobBarrier barrier) {
  if (barrier.last) left_.insert(rank);
  return gather();
}

Future<> Generation::gather() {
  Future<> met = barrier_.future();
  if (++present_ == rank_map_.size() && !closed_ && !incompatible_) {
    present_ = 0;
    std::exchange(barrier_, {}).fulfil();
  }
  return met;
}

void Generation::exited(const Exited& event) {
  const bool joined = joined_.contains(event.rank);
  root_cause_.exited(event, !joined || left_.contains(event.rank));
  if (!joined && !absentee_) absentee_ = event.rank;
  if (absentee_ && !joined_.empty()) root_cause_.blame(*absentee_, absent);
}

void Generation::disconnected(Rank rank) {
  ++disconnected_;
  if (!left_.contains(rank)) root_cause_.dropped(rank);
}

std::optional<Rank> Generation::latecomer() const {
  if (std::ssize(joined_) == rank_map_.size()) return std::nullopt;
  Rank late = 0;
  while (joined_.contains(late)) ++late;
  return late;
}

Future<int> Generation::await_stop_signal() {
  stops_gracefully_ = true;
  return stop_signal_.future();
}

void Generation::stopped(Rank rank, const Stopped& stop) {
  if (stoppers_.empty()) stop_ = {stop.status, stop.report};
  stoppers_.insert(rank);
  root_cause_.excuse(stop.status);
}

std::optional<JobResult> Generation::planned_stop() const {
  const bool is_unanimous = std::ssize(stoppers_) == rank_map_.size();
  if (is_unanimous || (is_stopping() && !root_cause_.suspects())) return stop_;
  return std::nullopt;
}

void Generation::close() {
  closed_ = true;
  root_cause_.close();
}

}  // namespace stretto::detail::inline actors
