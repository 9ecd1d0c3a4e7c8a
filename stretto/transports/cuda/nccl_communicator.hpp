// A non-blocking NCCL communicator. A call on it may return before its work is on the stream, so
// nothing else is launched or recorded until await_launch() is ready.
#pragma once

#include <cstring>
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

/// The value that the first member has given.
template <class T>
Future<T> from_first_member(Backend& host, std::vector<Rank> members, Fabric::Tag tag, T value) {
  const Call share{.operation = Operation::broadcast,
                   .group = {members},
                   .root = members.front(),
                   .whole = Buffer::copy_of(std::as_bytes(std::span(&value, 1))),
                   .tag = tag};
  co_await host.launch(share);
  std::memcpy(&value, share.whole.data, sizeof value);
  co_return value;
}

class NcclCommunicator {
 public:
  /// All members give it the same `tag`, which no other has.
  NcclCommunicator(std::shared_ptr<const CudaContext> context, std::vector<Rank> members,
                   Fabric::Tag tag)
      : context_(std::move(context)), members_(std::move(members)), tag_(tag) {}
  /// Aborts it, which may never return.
  ~NcclCommunicator();
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  /// Every member calls it. The id travels by a broadcast on `host`.
  Future<> open(Rank rank, Backend& host);

  const std::vector<Rank>& members() const { return members_; }
  Fabric::Tag tag() const { return tag_; }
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
  Fabric::Tag tag_;
  ncclComm_t handle_ = nullptr;
};

}  // namespace stretto::detail::inline transports
