// The ranks of a process group, as a job that lasts until the group is destroyed. Its subgroups
// share it, and a failure in one fails them all.
//
// It is a job of its own, with its own loop and with a coordinator in rank 0, because a process
// group need not be its launcher's job: it may have other ranks, and may be made again. That also
// keeps its calls out of the order of an engine's in the same process.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "stretto/tensors/backend/call_order.hpp"
#include "stretto/tensors/backend/callback_threads.hpp"
#include "stretto/tensors/communicator.hpp"

namespace stretto::detail::inline tensors {

/// Any thread may call it.
class BackendJob {
 public:
  /// Returns once all ranks have joined. It needs the store no longer than that.
  BackendJob(c10d::Store& store, Rank rank, int size, Duration timeout);
  ~BackendJob();
  BackendJob(const BackendJob&) = delete;
  BackendJob& operator=(const BackendJob&) = delete;

  Rank rank() const { return rank_; }
  /// Null once this rank has left, and in a forked child.
  std::shared_ptr<RankContext> rank_context() const;
  const CallbackThreads& callback_threads() const { return callback_threads_; }

  /// For a new group. leave() finishes the calls that are still in it.
  std::shared_ptr<CallOrder> make_order();
  /// For a store that outlives the process group: has leave() delete the keys that other back ends
  /// put there under `prefix`, which those of the next process group would take for their own.
  void clear_on_leaving(c10::intrusive_ptr<c10d::Store> store, std::string prefix);

  /// Fails the job, unless the error is only a bad argument. Returns the first cause.
  std::string explain(const std::exception_ptr& error);
  /// Waits for this rank's collectives, or with a `failure`, fails the job with that. It throws
  /// nothing of Stretto's, and does nothing the second time.
  void leave(const std::optional<std::string>& failure = {});

 private:
  bool is_forked() const;

  Rank rank_;
  int process_;
  mutable std::mutex mutex_;
  std::shared_ptr<RankContext> rank_context_;
  std::vector<std::weak_ptr<CallOrder>> orders_;
  std::function<void()> clear_store_;
  std::optional<std::string> first_cause_;
  CallbackThreads callback_threads_;
};

/// Saturates, since a program that wants no timeout may give one of a thousand years.
constexpr Duration duration_of(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout, std::chrono::years(100));
}

/// Throws torch.distributed's DistBackendError.
[[noreturn]] void throw_backend_error(const std::string& message);

}  // namespace stretto::detail::inline tensors
