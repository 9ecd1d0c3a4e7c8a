// Stands in for the CUDA driver and NCCL under simulated ranks. Work on a stream runs only when an
// event is queried, and only int32 sums are known. Breaking NCCL's protocol fails the test.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "stretto/transports/cuda/api.hpp"

namespace stretto::detail {

/// One at a time: the table's functions have no argument by which to find it.
struct FakeCuda {
  /// Returns false while it must wait.
  using Work = std::function<bool()>;
  struct Queue {
    std::deque<Work> work;
  };
  struct Communicator {
    int id = 0;
    int size = 0;
    int number = 0;
    int device = 0;
    int calls = 0;
    /// Polls until its last call is on the stream.
    int polls_left = 0;
  };
  /// By communicator's id, then a transfer's sender or -1, then the number of the call.
  using Key = std::tuple<int, int, int>;

  FakeCuda();
  ~FakeCuda();
  static CudaApi api();

  std::deque<Queue> streams;
  std::deque<Communicator> communicators;
  /// What each member has put into a call.
  std::map<Key, std::map<int, std::vector<std::byte>>> inputs;
  std::map<Key, int> transfers;
  std::vector<Work> group;
  Queue* group_stream = nullptr;
  int ids = 0;
  int polls = 0;
  std::atomic<int> aborts = 0;
  ncclResult_t asynchronous_error = ncclSuccess;
};

}  // namespace stretto::detail
