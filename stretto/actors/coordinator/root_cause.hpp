// Finds the first cause of a job's failure among the signs that reach the coordinator, in whatever
// order they come. A closed connection or a PeerError only raises a suspicion, which a real cause
// replaces. Once there is a real cause, all that follows is a consequence.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "stretto/actors/protocol.hpp"
#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

class RootCause {
 public:
  RootCause() = default;
  /// With `pass_on_status`, the job ends with the status of the rank that failed first.
  RootCause(int ranks, bool pass_on_status) : ranks_(ranks), pass_on_status_(pass_on_status) {}

  /// Notes a cause that the coordinator has seen for itself. Returns true if that is now the cause.
  bool blame(std::string report, int status = 1);
  /// `what` completes "rank 2 (node1) ...". Returns true if that is now the cause.
  bool blame(const RankMap& map, Rank rank, const std::string& what);
  /// The rank has reported an exception. Returns true if that is now the cause.
  bool failed(const RankMap& map, Rank rank, const control::Fail& failure);
  /// The rank's connection closed before it had left the job.
  void dropped(const RankMap& map, Rank rank);
  /// `expected` says whether status 0 is in order: the rank has left, or never joined.
  void exited(const RankMap& map, const control::Exited& event, bool expected);
  /// From now on, this exit status is in order wherever 0 is.
  void accept_status(int status) { accepted_status_ = status; }
  /// Puts the same cause in better words.
  void reword(std::string report) { result_.report = std::move(report); }
  /// The ranks are being told to end, so what they do from now on proves nothing.
  void close() { closed_ = true; }

  /// Whether there has been any sign of a failure.
  bool is_suspected() const { return evidence_ != Evidence::none; }
  /// Whether waiting for more signs could not change the report.
  bool is_settled() const {
    return evidence_ == Evidence::certain && (!usage_error_ || all_have_usage_error());
  }
  /// What the surviving ranks are told.
  const std::string& text() const { return result_.report; }
  JobResult result() const;

  auto wire_fields() {
    auto& [ranks, pass_on_status, closed, accepted, evidence, rank, result, secondary, error,
           error_ranks] = *this;
    return std::tie(ranks, pass_on_status, closed, accepted, evidence, rank, result, secondary,
                    error, error_ranks);
  }

 private:
  /// A sign replaces the cause only if it is stronger.
  enum class Evidence { none, peer_error, dropped, certain };

  bool consider(Evidence evidence, std::optional<Rank> rank, JobResult result);
  bool all_have_usage_error() const { return std::ssize(usage_error_ranks_) == ranks_; }

  int ranks_ = 0;
  bool pass_on_status_ = false;
  bool closed_ = false;
  int accepted_status_ = 0;
  Evidence evidence_ = Evidence::none;
  std::optional<Rank> failed_rank_;
  JobResult result_;
  /// Ranks that have failed with a PeerError, and so because of another rank.
  std::set<Rank> secondary_failures_;
  /// If the cause is a UsageError: its message, and the ranks that have had the same.
  std::optional<std::string> usage_error_;
  std::set<Rank> usage_error_ranks_;
};

}  // namespace stretto::detail::inline actors
