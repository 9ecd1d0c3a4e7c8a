#include "stretto/tensors/memory/memory_use.hpp"

#include <algorithm>
#include <fstream>

#include <ATen/DeviceAccelerator.h>
#include <sys/resource.h>
#include <unistd.h>

#include "stretto/launch/hosts/resources.hpp"
#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline tensors {
namespace {

RankRuntime& runtime_of(const World& world) { return WorldAccess::rank_context(world)->runtime(); }

auto gpu_stats(const World& world) {
  return at::accelerator::getDeviceStats(world.device().index());
}

}  // namespace

double live_tensor_bytes(const World& world) {
  return static_cast<double>(world.device().is_cpu()
                                 ? PooledAllocations::balance()
                                 : gpu_stats(world).allocated_bytes.front().current);
}

double held_bytes(const World& world) {
  if (const std::optional<GpuFacts> gpu = gpu_facts(runtime_of(world).device())) {
    return static_cast<double>(gpu->held_bytes + gpu_stats(world).reserved_bytes.front().current);
  }
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

double peak_held_bytes(const World& world) {
  if (const std::optional<GpuFacts> gpu = gpu_facts(runtime_of(world).device())) {
    return static_cast<double>(gpu->peak_bytes + gpu_stats(world).reserved_bytes.front().peak);
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024;
}

double share_of_free_bytes(const World& world) {
  RankRuntime& runtime = runtime_of(world);
  const std::optional<GpuFacts> gpu = gpu_facts(runtime.device());
  // Once this gather returns, every rank has opened its device, so the free memory allows for all
  // their CUDA contexts.
  const std::pair place(runtime.position().host, gpu ? gpu->address : "");
  const auto sharers = std::ranges::count(gather_values(world, place), place);
  if (!gpu) return static_cast<double>(free_memory_bytes()) / runtime.position().local_size;
  return static_cast<double>(free_gpu_bytes(runtime.device())) / static_cast<double>(sharers);
}

}  // namespace stretto::detail::inline tensors
