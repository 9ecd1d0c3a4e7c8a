// Whether a failed job starts again, and what it reports when it does not. Failures count only in a
// row: progress wipes them out.
#pragma once

#include <cstdint>
#include <optional>

#include "stretto/actors/coordinator/root_cause.hpp"

namespace stretto::detail::inline actors {

class Retries {
 public:
  explicit Retries(int limit) : limit_(limit) {}

  void committed(std::int64_t step);
  bool allow(const JobResult& failure) const { return !failure.is_misuse() && in_a_row_ < limit_; }
  void spend(const JobResult& failure);
  int in_a_row() const { return in_a_row_; }
  /// The first cause of the row that `last` ends.
  JobResult give_up(const JobResult& last) const;

 private:
  int limit_;
  int in_a_row_ = 0;
  JobResult first_;
  std::optional<std::int64_t> safe_step_;
};

}  // namespace stretto::detail::inline actors
