#include "stretto/actors/coordinator/root_cause.hpp"

#include <fmt/format.h>

#include "stretto/launch/exit_status.hpp"

namespace stretto::detail::inline actors {
using namespace control;

bool RootCause::consider(Evidence evidence, std::optional<Rank> rank, JobResult result) {
  // Even after the close, a rank that had dropped out before may turn out to have been killed.
  const bool explains = evidence_ == Evidence::dropped && rank == failed_rank_;
  if (evidence <= evidence_ || (closed_ && !explains)) return false;
  evidence_ = evidence;
  failed_rank_ = rank;
  result_ = std::move(result);
  return true;
}

bool RootCause::blame(std::string report, int status) {
  return consider(Evidence::certain, std::nullopt, {status, std::move(report)});
}

bool RootCause::blame(const RankMap& map, Rank rank, const std::string& what) {
  return consider(Evidence::certain, rank, {1, fmt::format("{} {}", map.describe(rank), what)});
}

bool RootCause::failed(const RankMap& map, Rank rank, const Fail& failure) {
  const bool usage = failure.blame == Blame::usage;
  if (failure.blame == Blame::peer) secondary_failures_.insert(rank);
  const bool first =
      consider(failure.blame == Blame::peer ? Evidence::peer_error : Evidence::certain, rank,
               {usage ? 2 : 1, fmt::format("{} failed: {}", map.describe(rank), failure.message)});
  if (first && usage) usage_error_ = failure.message;
  if (usage && usage_error_ == failure.message) usage_error_ranks_.insert(rank);
  return first;
}

void RootCause::dropped(const RankMap& map, Rank rank) {
  if (secondary_failures_.contains(rank)) return;
  consider(Evidence::dropped, rank,
           {1, map.describe(rank) + " dropped out without leaving the job"});
}

void RootCause::exited(const RankMap& map, const Exited& event, bool expected) {
  const int status =
      event.exit.signal != 0 ? status_of_signal(event.exit.signal) : event.exit.status;
  const bool in_order = expected && (status == 0 || status == accepted_status_);
  if (event.stopped || secondary_failures_.contains(event.rank) || in_order) return;
  consider(Evidence::certain, event.rank,
           {1, fmt::format("{} {}{}", map.describe(event.rank), describe(event.exit),
                           status == 0 ? " without leaving the job" : "")});
  if (pass_on_status_ && failed_rank_ == event.rank && status != 0 && !usage_error_)
    result_.status = status;
}

JobResult RootCause::result() const {
  // A mistake that every rank makes is the caller's, not any one rank's.
  if (all_have_usage_error()) return {2, *usage_error_};
  return result_;
}

}  // namespace stretto::detail::inline actors
