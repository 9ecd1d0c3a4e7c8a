// Makes a rank's device and collectives.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "stretto/runtime/device.hpp"
#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/runtime/timeline.hpp"
#include "stretto/runtime/transport.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail {

/// What is missing, as in "the NVIDIA driver finds no GPU". Nothing if a GPU can be used.
std::optional<std::string> why_no_gpu();

/// The visible GPU with that number. Throws UsageError if there is none. It sets NCCL's variables,
/// so call it before starting threads. `interface`, if given, is the only one for NCCL's sockets.
std::unique_ptr<Device> open_cuda_device(int local_rank, const std::string& interface = "");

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
};

/// Build and destroy them while the loop does not run. They spawn one actor on the System, and end
/// when it does.
std::unique_ptr<Collectives> make_collectives(const CollectivesParts& parts);

}  // namespace stretto::detail
