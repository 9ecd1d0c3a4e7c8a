// What profilers and metrics learn of a GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "stretto/runtime/device.hpp"

namespace stretto::detail::inline transports {

struct GpuFacts {
  /// As the driver has it: "NVIDIA H100 80GB HBM3".
  std::string name;
  /// What Device::allocate holds, and the most that it has. LibTorch's allocator does not see it.
  std::uint64_t held_bytes = 0;
  std::uint64_t peak_bytes = 0;
  /// Its matrix units take bf16, as they do from Ampere on.
  bool has_bf16 = false;
  /// On the PCI bus. It tells the GPUs of a host apart, whichever of them a process is shown.
  std::string address;
};

/// Nothing for the CPU.
std::optional<GpuFacts> gpu_facts(const Device& device);
/// What no process holds now. 0 for the CPU.
std::uint64_t free_gpu_bytes(const Device& device);

/// Empty for the CPU. Otherwise each call gives the GPU a trifle to do, unless the last is still
/// undone, and says whether it was done in a moment. It throws if the GPU has failed, and may block
/// for as long as the driver does. It may outlive the device.
std::function<bool()> gpu_probe(const Device& device);

/// An NVTX range, which Nsight shows, for as long as it lives. It may end on another thread.
class ProfiledRange {
 public:
  explicit ProfiledRange(const std::string& name);
  ProfiledRange(ProfiledRange&& other) noexcept : id_(std::exchange(other.id_, std::nullopt)) {}
  ~ProfiledRange();

 private:
  std::optional<std::uint64_t> id_;
};

}  // namespace stretto::detail::inline transports
