// Collective calls, on host or device memory.
//
// A call takes its place in the order when it is made, and is recorded in the CallLog then. It
// holds its buffers until it completes, and starts after their events. Its future is the only way
// to the result: on the host it is ready when the bytes are; on a device it is ready once the call
// is on its stream, and the buffer carries the event to wait for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "stretto/runtime/buffer.hpp"
#include "stretto/runtime/device.hpp"
#include "stretto/runtime/future.hpp"
#include "stretto/runtime/types.hpp"
#include "stretto/transports/call_log.hpp"
#include "stretto/transports/dtype.hpp"
#include "stretto/transports/flight_recorder.hpp"

namespace stretto::detail::inline transports {

/// A lane is an independent queue of calls, like a communicator with its own stream. The calls of
/// one group in one lane complete in order, and never queue behind another lane's transfers.
enum class Lane { general, gather, reduce, tensor, pipeline, uneven_join, snapshot, checkpoint };

/// The lanes from `uneven_join` on take host memory only and are left out of the CallLog, because
/// ranks make their calls at different points of their programs.
constexpr bool is_logged(Lane lane) { return lane < Lane::uneven_join; }

struct Group {
  /// Distinct, this rank among them, in the same order on each. Shard i is that of `members[i]`.
  std::vector<Rank> members;
  Lane lane = Lane::general;
  /// Tells apart groups of the same members. Each has its own order of calls, and its own call log.
  std::uint64_t identity = 0;
  /// Actors make its calls, at no fixed point of the program, and also after that has ended.
  bool is_of_actors = false;

  auto operator<=>(const Group&) const = default;
};

/// Two members of `group`, in the order that they have there, as a group of their own.
Group pair_in(const Group& group, Rank first, Rank second);

struct CallOptions {
  /// What the call is for, such as a unit's name. Equal on every member.
  std::string label;
  /// An earlier call's result, which this one starts after, its event included. It keeps its place
  /// in the order meanwhile.
  std::optional<Future<Buffer>> after;
  /// How long the call may take once its turn has come. Without it, the stall timeout applies.
  std::optional<Duration> timeout;
};

/// The event that a call's buffers may be touched after. It is null on the host.
using Ready = std::shared_ptr<Event>;

/// One side of a point-to-point message on host memory. It matches the oldest other side that has
/// the same group and tag, whatever other calls are under way.
struct TaggedMessage {
  /// A receive without one takes a message from any member.
  std::optional<Rank> peer;
  Buffer buffer;
  int tag = 0;
  /// Equal on both sides, as the size of the buffer is.
  std::string label;
  /// A receive may be posted long before its message comes, so the timeout runs only once this is
  /// ready.
  Future<> awaited;
  std::optional<Duration> timeout;
};

struct Transfer {
  Rank peer = 0;
  Buffer buffer;
};

struct Exchanged {
  std::vector<Buffer> received;
  /// The event of those, and of the buffers that were sent.
  Ready ready;
};

/// Use it on the loop only. It asserts that. Bad arguments throw UsageError. Any other error fails
/// the rank's System and every call, and so does a call that waits for the stall timeout while none
/// completes.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// Returns `whole`. `shard` lies apart from it, or is this rank's own range of it.
  virtual Future<Buffer> all_gather(const Group& group, Buffer shard, Buffer whole, DType dtype,
                                    CallOptions options) = 0;
  /// Returns `shard`, placed as for all_gather. The rest of `whole` is left as it was.
  virtual Future<Buffer> reduce_scatter(const Group& group, Buffer whole, Buffer shard, DType dtype,
                                        Reduction reduction, CallOptions options) = 0;
  /// In place. Every member gets the same bits.
  virtual Future<Buffer> all_reduce(const Group& group, Buffer buffer, DType dtype,
                                    Reduction reduction, CallOptions options) = 0;
  /// In place. `root` is a rank of the job.
  virtual Future<Buffer> broadcast(const Group& group, Buffer buffer, DType dtype, Rank root,
                                   CallOptions options) = 0;
  /// In place on `root`. The others' buffers are left as they were.
  virtual Future<Buffer> reduce(const Group& group, Buffer buffer, DType dtype, Reduction reduction,
                                Rank root, CallOptions options) = 0;
  /// Only `root` gives `parts`: one for each member, each as large as `shard`.
  virtual Future<Ready> gather(const Group& group, Buffer shard, std::vector<Buffer> parts,
                               DType dtype, Rank root, CallOptions options) = 0;
  virtual Future<Ready> scatter(const Group& group, std::vector<Buffer> parts, Buffer shard,
                                DType dtype, Rank root, CallOptions options) = 0;
  /// Each list has a buffer for each member, of any size that the two ranks agree on.
  virtual Future<Ready> all_to_all(const Group& group, std::vector<Buffer> sends,
                                   std::vector<Buffer> receives, CallOptions options) = 0;
  virtual Future<> barrier(const Group& group, CallOptions options) = 0;
  /// Sends and receives as one call, so that opposing transfers cannot deadlock. Only the peers
  /// named take part; transfers between two ranks match in order.
  virtual Future<Exchanged> exchange(const Group& group, std::vector<Transfer> sends,
                                     std::vector<Transfer> receives, CallOptions options) = 0;

  /// Ready once the peer has received it. If the peer leaves first, only this future fails.
  virtual Future<> send(const Group& group, TaggedMessage message) = 0;
  /// Returns the sender.
  virtual Future<Rank> receive(const Group& group, TaggedMessage message) = 0;

  /// This rank makes no more calls in the group, or in its pairs. Later groups of the same members
  /// take over its NCCL communicators and its streams.
  virtual void retire(const Group& group) = 0;

  /// For collectives that were made for the CPU: from now on they take this GPU's memory too.
  virtual void add_gpu(Device& gpu) = 0;
  /// Ready once every call so far on GPU memory is on its stream.
  virtual Future<> launched() const = 0;

  virtual CallLog& call_log() = 0;
  /// Any thread.
  virtual FlightRecorder& recorder() = 0;
  /// Payload bytes that this rank has sent in these calls.
  virtual std::uint64_t sent_bytes() const = 0;

  /// Tells the members of every group, the whole job among them, that this rank is leaving, so
  /// that one that makes a further call gets an error at once. Ready when all calls have completed
  /// and matched.
  virtual Future<> close() = 0;
  /// Tells the same to all groups but those of these members, and to peers that send or receive.
  virtual void leave_all_but(std::vector<std::vector<Rank>> groups) = 0;
};

}  // namespace stretto::detail::inline transports
