// The double's communicators, and NCCL's rules for calling them. A GPU runs one kernel at a time,
// in the order of their launches, as NCCL_LAUNCH_ORDER_IMPLICIT allows. That orders no memory.
#pragma once

#include <set>
#include <thread>

#include <nccl.h>

#include "tests/gpu/double/launch.hpp"
#include "tests/gpu/double/machine.hpp"

namespace stretto::gpu_double {

struct Communicator {
  std::string id;
  int gpu = 0;
  int rank = 0;
  int size = 0;
  /// Each member's address, as far as they have come.
  std::vector<std::string> members;
  bool is_ready = false;
  bool is_aborted = false;
  std::thread::id caller = std::this_thread::get_id();
  /// The algorithms that it has used.
  std::set<std::string> connected;
};

/// Checks that the call may be made now, connects its algorithm, and lets `describe` add it to a
/// launch. That is the open group's, or else one of its own.
ncclResult_t add_call(
    ncclComm_t handle, cudaStream_t stream, const std::string& algorithm,
    const std::function<void(const Machine::Lock&, const Communicator&, Launch&)>& describe);

}  // namespace stretto::gpu_double
