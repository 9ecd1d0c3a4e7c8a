// Finds the first cause of a job's failure among the signs that reach the coordinator, in whatever
// order they come. A closed connection or a PeerError only raises a suspicion, which a real cause
// replaces. Once there is a real cause, all that follows is a consequence.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "stretto/actors/protocol.hpp"
#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

class RootCause {
 public:
  /// With `pass_on_status`, the job ends with the status of the rank that failed first.
  RootCause(const RankMap& rank_map, bool pass_on_status)
      : rank_map_(rank_map), pass_on_status_(pass_on_status) {}

  /// A cause that the coordinator has seen for itself.
  void blame(std::string report, int status = 1);
  /// `what` completes "rank 2 (node1) ...". These two are true if that is now the cause.
  bool blame(Rank rank, const std::string& what);
  bool failed(Rank rank, const control::Fail& failure);
  /// Its connection closed before it had left.
  void dropped(Rank rank);
  /// `expected` says whether status 0 is in order: the rank has left, or never joined.
  void exited(const control::Exited& event, bool expected);
  /// This status is now in order wherever 0 is.
  void excuse(int status) { excused_ = status; }
  /// Puts the same cause in better words.
  void reword(std::string report) { result_.report = std::move(report); }
  /// The ranks are being told to end, so what they do from now on proves nothing.
  void close() { closed_ = true; }

  bool suspects() const { return weight_ != Weight::none; }
  /// Whether waiting for more signs could not change the report.
  bool is_settled() const { return weight_ == Weight::certain && (!misuse_ || all_misused()); }
  /// For the surviving ranks.
  const std::string& cause() const { return result_.report; }
  JobResult result() const;

 private:
  enum class Weight { none, indirect, dropped, certain };

  bool consider(Weight weight, std::optional<Rank> rank, JobResult result);
  bool all_misused() const { return std::ssize(misusers_) == rank_map_.size(); }

  const RankMap& rank_map_;
  bool pass_on_status_;
  bool closed_ = false;
  int excused_ = 0;
  Weight weight_ = Weight::none;
  std::optional<Rank> failed_rank_;
  JobResult result_;
  /// Ranks that have failed with a PeerError.
  std::set<Rank> secondary_failures_;
  /// If the cause is a UsageError: its message, and the ranks that have had the same.
  std::optional<std::string> misuse_;
  std::set<Rank> misusers_;
};

}  // namespace stretto::detail::inline actors
