// Takes the place of this folder in a build that found no CUDA or NCCL headers.
#include "stretto/transports/collectives/backend.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline transports {
namespace {

constexpr const char* reason = "this build of Stretto was made without CUDA and NCCL";

}  // namespace

std::optional<std::string> why_no_gpu() { return reason; }

std::unique_ptr<Device> open_cuda_device(const GpuRequest& /*request*/) {
  throw UsageError(reason);
}

std::unique_ptr<Backend> make_nccl_backend(const CollectivesParts& /*parts*/) {
  throw UsageError(reason);
}

std::optional<GpuFacts> gpu_facts(const Device& /*device*/) { return std::nullopt; }

std::uint64_t free_gpu_bytes(const Device& /*device*/) { return 0; }

std::function<bool()> gpu_probe(const Device& /*device*/) { return {}; }

ProfiledRange::ProfiledRange(const std::string& /*name*/) {}
ProfiledRange::~ProfiledRange() = default;

}  // namespace stretto::detail::inline transports
