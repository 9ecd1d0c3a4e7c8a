// The order in which each pipeline rank computes. A schedule is data, made by one pure function.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "stretto/strategies/modes.hpp"

namespace stretto::detail::inline strategies {

struct Task {
  /// Where a schedule has `weights`, its `backward` leaves the weights' gradients to that.
  enum class Pass { forward, backward, weights };
  Pass pass = Pass::forward;
  int stage = 0;
  std::int64_t microbatch = 0;

  auto operator<=>(const Task&) const = default;
};

struct TaskOrder {
  int stages = 1;
  bool splits_backward = false;
  std::vector<std::vector<Task>> by_rank;

  int rank_of(int stage) const { return stage % static_cast<int>(by_rank.size()); }
  /// The task of a neighbouring stage whose result this one takes, if there is one.
  std::optional<Task> source_of(const Task& task) const;
};

/// Without `trains` it has only forward passes.
TaskOrder order_tasks(const PipelineOptions& pipeline, std::int64_t microbatches, bool trains);

/// The most forward passes whose activations a rank holds at once.
std::int64_t most_in_flight(const TaskOrder& order, int rank);

/// "the backward pass of microbatch 5 in stage 1"
std::string describe(const Task& task);

}  // namespace stretto::detail::inline strategies
