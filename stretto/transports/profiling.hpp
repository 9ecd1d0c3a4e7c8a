// What profilers and metrics learn of a GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "stretto/runtime/device.hpp"

namespace stretto::detail {

struct GpuFacts {
  /// As the driver has it: "NVIDIA H100 80GB HBM3".
  std::string name;
  /// The most that Device::allocate has held at once. LibTorch's allocator does not see it.
  std::uint64_t peak_bytes = 0;
};

/// Nothing for the CPU.
std::optional<GpuFacts> gpu_facts(const Device& device);

/// An NVTX range, which Nsight shows, for as long as it lives. It may end on another thread.
class ProfiledRange {
 public:
  explicit ProfiledRange(const std::string& name);
  ProfiledRange(ProfiledRange&& other) noexcept : id_(std::exchange(other.id_, std::nullopt)) {}
  ~ProfiledRange();

 private:
  std::optional<std::uint64_t> id_;
};

}  // namespace stretto::detail
