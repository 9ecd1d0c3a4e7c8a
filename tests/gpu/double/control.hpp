// A strict stand-in for the CUDA driver, NCCL and LibTorch's GPU, on host memory. It is loaded
// under the libraries' own names, so Stretto's code runs on it unchanged. Breaking a rule prints
// "GPU double: ..." and ends the process with status 1. This is what a test can ask of it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stretto::gpu_double {

/// Names the folder through which the ranks of one job reach each other.
constexpr const char* folder_variable = "GPU_DOUBLE_FOLDER";

/// What each GPU says is free, and its major compute capability: 80 GB and 9 if they are unset.
constexpr const char* free_bytes_variable = "GPU_DOUBLE_FREE_BYTES";
constexpr const char* generation_variable = "GPU_DOUBLE_GENERATION";
/// If set, a process cannot reach its peers' GPUs, as in a control group of Slurm's.
constexpr const char* confined_variable = "GPU_DOUBLE_CONFINED";
/// Once the file that this names exists, no event of this process happens any more.
constexpr const char* stop_variable = "GPU_DOUBLE_STOP_FILE";

/// The host memory that is pinned now. LibTorch's allocator rounds each block up to a power of two.
std::size_t pinned_bytes();

/// What has made any thread wait for the GPU since the last call.
std::vector<std::string> take_host_waits();

/// Ignores the calls of cuStreamWaitEvent with these numbers, counted from 0 and from now.
void drop_waits(std::int64_t first, std::int64_t count = 1);
/// How many there have been since drop_waits().
std::int64_t count_waits();

/// From now on NCCL moves nothing on this GPU, and tells nobody.
void fall_silent(int gpu);
/// From now on its communicators report that a peer has failed.
void break_network(int gpu);

struct Counts {
  int communicators = 0;
  /// First uses of an algorithm on a communicator. Like making one, that takes GPU memory.
  int connections = 0;
  int aborts = 0;
  std::int64_t polls = 0;
  /// Of calls that returned before they were on their stream.
  std::int64_t late_launches = 0;
};
/// Since the last call.
Counts take_counts();

}  // namespace stretto::gpu_double
