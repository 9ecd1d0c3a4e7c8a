#include "stretto/transports/profiling.hpp"

#include "stretto/transports/cuda/cuda_device.hpp"

// NVTX is only headers, and does nothing until a profiler has put itself in.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace stretto::detail::inline transports {

std::optional<GpuFacts> gpu_facts(const Device& device) {
  const auto* gpu = dynamic_cast<const CudaDevice*>(&device);
  if (!gpu) return std::nullopt;
  return GpuFacts{gpu->context()->name(), gpu->held_bytes(), gpu->peak_bytes(),
                  gpu->context()->generation() >= 8, gpu->context()->pci_address()};
}

std::uint64_t free_gpu_bytes(const Device& device) {
  const auto* gpu = dynamic_cast<const CudaDevice*>(&device);
  return gpu ? gpu->free_bytes() : 0;
}

#ifdef NVTX_VERSION
ProfiledRange::ProfiledRange(const std::string& name) : id_(nvtxRangeStartA(name.c_str())) {}

ProfiledRange::~ProfiledRange() {
  if (id_) nvtxRangeEnd(*id_);
}
#else
ProfiledRange::ProfiledRange(const std::string& /*name*/) {}
ProfiledRange::~ProfiledRange() = default;
#endif

}  // namespace stretto::detail::inline transports
