#include "stretto/transports/profiling.hpp"

#include <thread>

#include <boost/scope/scope_exit.hpp>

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

// The trifle is an event, on a stream that has nothing else to wait for. A second device of the
// same GPU owns that stream.
std::function<bool()> gpu_probe(const Device& device) {
  const auto* gpu = dynamic_cast<const CudaDevice*>(&device);
  if (!gpu) return {};
  const auto own = std::make_shared<CudaDevice>(gpu->context()->api(), gpu->index(), false);
  return [own, stream = own->create_stream(), event = std::make_shared<std::shared_ptr<Event>>()] {
    // Otherwise these calls would spoil a CUDA graph that the program is capturing.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    const auto exchange_mode = [&] { own->context()->api().exchange_capture_mode(&mode); };
    exchange_mode();
    const boost::scope::scope_exit restore(exchange_mode);
    if (!*event) *event = own->record(stream);
    constexpr int most_looks = 50;
    for (int looks = 1; !own->has_happened(*event); ++looks) {
      if (looks == most_looks) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    event->reset();
    return true;
  };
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
