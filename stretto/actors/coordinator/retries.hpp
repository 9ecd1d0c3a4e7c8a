// Whether a failed job starts again, and what it reports when it does not. Failures count only in a
// row: progress wipes them out.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline actors {

class Retries {
 public:
  Retries() = default;
  explicit Retries(int limit) : limit_(limit) {}

  void committed(std::int64_t step);
  bool allow(const JobResult& failure) const { return !failure.is_misuse() && in_a_row_ < limit_; }
  void spend(const JobResult& failure);
  /// The report of a job that ends with `last`. It leads with the first of the failures in a row.
  JobResult give_up(const JobResult& last) const;

  auto wire_fields() {
    auto& [limit, in_a_row, first, safe_step] = *this;
    return std::tie(limit, in_a_row, first, safe_step);
  }

 private:
  int limit_ = 0;
  int in_a_row_ = 0;
  JobResult first_;
  std::optional<std::int64_t> safe_step_;
};

}  // namespace stretto::detail::inline actors
