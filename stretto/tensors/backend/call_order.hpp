// Makes the collectives of one process group take effect in the order in which they were made.
//
// A Communicator's call does part of its work on the caller's thread: it copies a strided input as
// it starts, and divides an average in wait(). But a script may wait only for its last call, or
// give one call's result to the next without waiting, since NCCL runs them all on one stream.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "stretto/tensors/communicator.hpp"

namespace stretto::detail::inline tensors {

/// Any thread may call it. It passes over calls that have failed, which their own waits report.
class CallOrder {
 public:
  /// Waits for the earlier calls that write what a new one uses, or that read what it writes.
  void make_way_for(at::TensorList inputs, at::TensorList outputs);
  /// Returns the call's number. With no works, it only takes a place in the order.
  std::uint64_t add(std::vector<Work> works, at::TensorList inputs, at::TensorList outputs);
  /// Waits for the calls that have lower numbers.
  void finish_before(std::uint64_t number);
  void finish_all();

 private:
  /// Addresses, which unlike tensors keep no memory from being freed.
  struct Extent {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    bool is_written = false;
  };
  struct Call {
    std::uint64_t number = 0;
    std::vector<Work> works;
    std::vector<Extent> extents;
  };

  static std::vector<Extent> extents_of(at::TensorList inputs, at::TensorList outputs);
  void drop_ended();

  std::mutex mutex_;
  /// A call stays until its results are in place, so that a second thread waits for that too.
  std::deque<std::shared_ptr<const Call>> calls_;
  std::uint64_t made_ = 0;
};

}  // namespace stretto::detail::inline tensors
