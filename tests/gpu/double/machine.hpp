// The GPUs of one process: their streams, events and memory. Work on a stream runs as late as it
// can: only when the host asks for it, or for something that waits for it.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <mutex>
#include <random>

#include "tests/gpu/double/memory.hpp"

namespace stretto::gpu_double {

constexpr int gpu_count = 8;

/// Returns false while it must wait.
using Work = std::function<bool()>;

struct Stream {
  std::size_t number = 0;
  int gpu = 0;
  Clock clock;
  std::deque<Work> queue;
  std::uint64_t finished = 0;
  bool carries_nccl = false;
  /// An NCCL call for it has returned ncclInProgress, and is not on it yet.
  bool is_awaiting_launch = false;
};

/// What an event holds. Without a stream it has happened.
struct Point {
  Stream* stream = nullptr;
  Clock clock;
};

class Machine {
 public:
  /// Holds the process's one machine for one thread.
  class Lock {
   public:
    Lock();
    Machine* operator->() const { return &machine_; }
    /// Lets other threads in while it waits.
    void wait_until(const std::function<bool()>& condition);

   private:
    Machine& machine_;
    std::unique_lock<std::mutex> lock_;
  };

  Stream& create_stream(int gpu) { return streams_.emplace_back(streams_.size(), gpu); }
  /// Stream i is the default stream of GPU i.
  Stream& stream(std::size_t number) { return streams_.at(number); }

  /// Checks the accesses for races, and keeps their memory until the work has run.
  void enqueue(Stream& stream, const std::string& what, const std::vector<Access>& accesses,
               Work work);
  void copy(Stream& stream, void* to, const void* from, std::size_t bytes);
  Point record(Stream& stream);
  /// Of all that each of a GPU's streams has been given.
  std::vector<Point> ends_of(int gpu);
  void wait(Stream& stream, const Point& point);
  /// Runs what the point needs, as far as that can run now.
  static bool advance(const Point& point);
  bool query(const Point& point);
  /// The host has waited for the point.
  void synchronised(const Point& point, const std::string& what);

  /// As LibTorch's caching allocators, for a GPU's stream or, without one, for pinned memory.
  void* allocate_cached(std::size_t bytes, Stream* stream);
  void free_cached(void* address);

  /// Where the bytes of any address really are.
  std::byte* bytes_at(const void* address, std::size_t bytes) const;
  bool tosses_heads() { return random_() % 2 == 0; }

  Memory memory;
  std::array<int, gpu_count> context_holders{};
  /// The GPUs that a rank of this process has ever opened.
  std::set<int> opened;
  std::vector<std::string> host_waits;

 private:
  Machine();

  std::mutex mutex_;
  std::deque<Stream> streams_;
  /// All that the host knows to have run.
  Clock seen_;
  /// The same, but for polls of NCCL's streams. Those come at any time, and must not hide a race.
  Clock awaited_;
  std::minstd_rand random_;
};

/// That of the calling thread's context.
int current_gpu();
/// From a CUstream.
Stream& stream_of(const Machine::Lock& machine, void* handle);

}  // namespace stretto::gpu_double
