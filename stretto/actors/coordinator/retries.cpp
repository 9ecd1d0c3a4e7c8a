#include "stretto/actors/coordinator/retries.hpp"

#include <fmt/format.h>

namespace stretto::detail::inline actors {

void Retries::committed(std::int64_t step) {
  if (safe_step_ && step <= *safe_step_) return;
  safe_step_ = step;
  in_a_row_ = 0;
}

void Retries::spend(const JobResult& failure) {
  if (in_a_row_++ == 0) first_ = failure;
}

JobResult Retries::give_up(const JobResult& last) const {
  if (in_a_row_ == 0 || last.is_misuse()) return last;
  JobResult result = first_;
  result.report += fmt::format("; gave up after {} restart{} without progress", in_a_row_,
                               in_a_row_ == 1 ? "" : "s");
  if (last.report != first_.report) result.report += ", when " + last.report;
  return result;
}

}  // namespace stretto::detail::inline actors
