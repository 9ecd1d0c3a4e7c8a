// Makes a rank's device and collectives.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "stretto/runtime/device.hpp"
#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/support/timeline.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/runtime/transport.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail::inline transports {

/// What is missing, as in "the NVIDIA driver finds no GPU". Nothing if a GPU can be used.
std::optional<std::string> why_no_gpu();

struct GpuRequest {
  /// Among the GPUs that the process can see.
  int index = 0;
  Rank rank = 0;
  /// If given, the only one for NCCL's sockets.
  std::string interface;
  /// Slurm has bound the GPU to this task, and may hide the host's others from it.
  bool is_bound_by_slurm = false;
};

/// Throws UsageError if there is no such GPU. It sets NCCL's variables, so call it before starting
/// threads.
std::unique_ptr<Device> open_cuda_device(const GpuRequest& request);

/// Each part outlives the collectives.
struct CollectivesParts {
  Loop& loop;
  System& system;
  Fabric& fabric;
  Device& device;
  Timeline& timeline;
  Rank rank = 0;
  int size = 1;
  Duration stall_timeout = std::chrono::minutes(10);
  /// The ranks that fail alone, and so are in no group with others.
  std::set<Rank> independent;
};

/// Build and destroy them while the loop does not run. They spawn actors on the System, and end
/// when it does.
std::unique_ptr<Collectives> make_collectives(const CollectivesParts& parts);

}  // namespace stretto::detail::inline transports
