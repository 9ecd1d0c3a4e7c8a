#include "stretto/actors/coordinator/root_cause.hpp"

#include <fmt/format.h>

#include "stretto/launch/exit_status.hpp"

namespace stretto::detail::inline actors {
using namespace control;

bool RootCause::consider(Weight weight, std::optional<Rank> rank, JobResult result) {
  // Even after the close, a rank that had dropped out before may turn out to have been killed.
  const bool explains = weight_ == Weight::dropped && rank == failed_rank_;
  if (weight <= weight_ || (closed_ && !explains)) return false;
  weight_ = weight;
  failed_rank_ = rank;
  result_ = std::move(result);
  return true;
}

void RootCause::blame(std::string report, int status) {
  consider(Weight::certain, std::nullopt, {status, std::move(report)});
}

bool RootCause::blame(Rank rank, const std::string& what) {
  return consider(Weight::certain, rank, {1, fmt::format("{} {}", rank_map_.describe(rank), what)});
}

bool RootCause::failed(Rank rank, const Fail& failure) {
  const bool usage = failure.blame == Blame::usage;
  if (failure.blame == Blame::peer) secondary_failures_.insert(rank);
  const bool first = consider(
      failure.blame == Blame::peer ? Weight::indirect : Weight::certain, rank,
      {usage ? 2 : 1, fmt::format("{} failed: {}", rank_map_.describe(rank), failure.message)});
  if (first && usage) misuse_ = failure.message;
  if (usage && misuse_ == failure.message) misusers_.insert(rank);
  return first;
}

void RootCause::dropped(Rank rank) {
  if (secondary_failures_.contains(rank)) return;
  consider(Weight::dropped, rank,
           {1, rank_map_.describe(rank) + " dropped out without leaving the job"});
}

void RootCause::exited(const Exited& event, bool expected) {
  const int status =
      event.exit.signal != 0 ? status_of_signal(event.exit.signal) : event.exit.status;
  const bool in_order = expected && (status == 0 || status == excused_);
  if (event.stopped || secondary_failures_.contains(event.rank) || in_order) return;
  consider(Weight::certain, event.rank,
           {1, fmt::format("{} {}{}", rank_map_.describe(event.rank), describe(event.exit),
                           status == 0 ? " without leaving the job" : "")});
  if (pass_on_status_ && failed_rank_ == event.rank && status != 0 && !misuse_)
    result_.status = status;
}

JobResult RootCause::result() const {
  // A mistake that every rank makes is the caller's, not any one rank's.
  if (all_misused()) return {2, *misuse_};
  return result_;
}

}  // namespace stretto::detail::inline actors
