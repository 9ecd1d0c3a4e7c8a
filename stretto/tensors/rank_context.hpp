// This process's RankRuntime as LibTorch's threads see it. All ordering between a caller's stream
// and the collectives' streams happens here: to_buffer() on the way in, and wait_on_stream() on the
// way out.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stretto/actors/rank/rank_runtime.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto::detail::inline tensors {

/// What an engine says of the microbatches that its ranks repeat for each other.
enum class CheckNews : std::uint8_t { unchecked, passed, failed };

class RankContext {
 public:
  explicit RankContext(const WorldOptions& options);
  /// For the torch.distributed back end. Its GPU is that of the first GPU tensor that it gets.
  RankContext(const ExternalRank& backend_rank, KeyValueStore& store);
  /// In a process that is played.
  RankContext(std::unique_ptr<RankProcess> process, const Credentials& credentials);
  ~RankContext();

  RankRuntime& runtime() { return runtime_; }
  at::Device device() const { return device_; }

  /// Runs `call(collectives)` on the loop. Calls keep their order, among themselves and among the
  /// messages that this thread sends to local actors.
  template <class F>
  auto submit(F call) {
    return runtime_.scope().submit(
        [this, call = std::move(call)] { return call(runtime_.collectives()); });
  }

  /// An event that happens once the caller's stream has done all that it has been given so far.
  std::shared_ptr<Event> record_event();
  /// The tensor's memory, ready once the caller's stream has finished with it.
  Buffer to_buffer(const at::Tensor& tensor);
  /// Waits for a result, and orders the caller's stream after it.
  Buffer wait_on_stream(const Future<Buffer>& result);

  /// Returns once all that this thread has asked of NCCL is on its stream. Call it before returning
  /// to the program, whose own calls to NCCL must not overlap these, or pass them on some ranks.
  void await_launches();

  /// Makes the rank's device the calling thread's. A new thread is on GPU 0, where LibTorch would
  /// open a context for it.
  void adopt_thread() const;
  Stream current_stream() const;

  template <class T>
  T wait(const Future<T>& future) {
    const TimePoint start = begin_wait();
    if constexpr (std::is_void_v<T>) {
      future.get();
      end_wait(start);
    } else {
      T value = future.get();
      end_wait(start);
      return value;
    }
  }
  /// False if the future is not ready in that time.
  bool wait_for(const Future<>& future, Duration timeout);
  /// The time spent in wait() and wait_on_stream().
  Duration waited() const { return Duration(waited_); }

  /// Does nothing once the rank has left or failed.
  void leave();
  bool fail(const std::exception_ptr& cause);

  /// Lets a higher layer keep one object per set of ranks.
  std::shared_ptr<void>& attachment(const std::vector<Rank>& members) {
    return attachments_[members];
  }

  /// How many collectives of several ranks the program has called, apart from engines and actors.
  std::atomic<std::uint64_t> programs_calls = 0;

  /// Set by the rank's Checkpointer. All of an engine's `members` call it alike.
  std::function<void(const std::vector<Rank>& members, CheckNews news)> hear_of_checks;

 private:
  void take_gpu(at::Device gpu);
  TimePoint begin_wait();
  void end_wait(TimePoint start);

  RankRuntime runtime_;
  std::atomic<at::Device> device_;
  bool shares_nccl_;
  bool takes_any_gpu_ = false;
  std::mutex taking_gpu_;
  std::atomic<Duration::rep> waited_ = 0;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  bool left_ = false;
  std::map<std::vector<Rank>, std::shared_ptr<void>> attachments_;
};

struct WorldAccess {
  static const std::shared_ptr<RankContext>& rank_context(const World& world) {
    return world.rank_context_;
  }
  static const std::vector<Rank>& members(const World& world) { return world.members_; }
  /// That of a call which this thread makes now.
  static Group group(const World& world);
  /// `members` are ranks of the job. Without any, all of them.
  static World of(std::shared_ptr<RankContext> rank_context, std::vector<Rank> members = {});
  /// The same ranks, for an engine, whose calls have one order whichever thread drives it.
  static World in_programs_order(World world) {
    world.is_programs_ = true;
    return world;
  }
  /// The same ranks, with their calls and those of their subsets in another lane.
  static World in_lane(World world, Lane lane) {
    world.lane_ = lane;
    return world;
  }
};

struct RunOutcome {
  int status = 0;
  /// A failure that no coordinator reports.
  std::exception_ptr unreported;
};

/// stretto::run, with the World that `join` gives. It prints nothing.
RunOutcome run_in(const std::function<World()>& join, const std::function<void(World&)>& body);

}  // namespace stretto::detail::inline tensors
