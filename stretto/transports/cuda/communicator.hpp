// A non-blocking NCCL communicator. A call on it may return before its work is on the stream, so
// nothing else is launched or recorded until await_launch() is ready.
#pragma once

#include <memory>

#include "stretto/transports/collectives/backend.hpp"
#include "stretto/transports/cuda/cuda_device.hpp"

namespace stretto::detail::inline transports {

/// Waits between polls: briefly at first, and never for more than a millisecond.
class Backoff {
 public:
  /// Call it from a coroutine.
  Future<> next();

 private:
  Duration length_ = std::chrono::microseconds(10);
};

class Communicator {
 public:
  Communicator(std::shared_ptr<const CudaContext> context, std::vector<Rank> members)
      : context_(std::move(context)), members_(std::move(members)) {}
  /// Aborts it, which may never return.
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Every member calls it, with the same `tag`. The id travels by a broadcast on `host`.
  Future<> open(Rank rank, Backend& host, Fabric::Tag tag);

  ncclComm_t handle() const { return handle_; }
  /// NCCL's number for a member.
  int number_of(Rank rank) const { return static_cast<int>(index_of(members_, rank)); }

  /// Whether its last call is on the stream. Throws if anything on it has failed.
  bool poll() const;
  Future<> await_launch() const;
  /// Polls for about as long as a launch takes, which is less than the shortest sleep. True if the
  /// call is on the stream by then.
  bool spin() const;

 private:
  std::shared_ptr<const CudaContext> context_;
  std::vector<Rank> members_;
  ncclComm_t handle_ = nullptr;
};

}  // namespace stretto::detail::inline transports
