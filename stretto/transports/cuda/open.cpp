// Finds out whether this machine's GPUs can be used, and sets NCCL up for them.
#include "stretto/transports/open.hpp"

#include <array>
#include <cstdlib>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/transports/cuda/cuda_device.hpp"
#include "stretto/transports/shared_gpus.hpp"

namespace stretto::detail {
namespace {

/// The first with NCCL_LAUNCH_ORDER_IMPLICIT.
constexpr int oldest_nccl = NCCL_VERSION(2, 26, 0);

int count_usable_gpus(const CudaApi& api) {
  const CUresult started = api.init(0);
  int count = 0;
  if (started != CUDA_ERROR_NO_DEVICE) {
    api.check(started, "start");
    api.check(api.count_devices(&count), "count the GPUs");
  }
  if (count == 0) throw UsageError("the NVIDIA driver finds no GPU");
  int version = 0;
  api.check(api.nccl_version(&version), "give its version");
  if (version < oldest_nccl) {
    throw UsageError(fmt::format("NCCL is version {}.{}, and Stretto needs 2.26 or newer",
                                 version / 10000, version / 100 % 100));
  }
  return count;
}

void prefer(const char* variable, const std::string& value) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): NCCL takes these settings in no other way.
  setenv(variable, value.c_str(), 0);
}

void refuse(const char* variable, std::string_view value) {
  if (const char* set = std::getenv(variable); set && set == value) {
    throw UsageError(fmt::format("{}={} would let ranks hang: unset it", variable, value));
  }
}

bool shares_gpus() {
  const char* value = std::getenv(share_gpus_variable);
  return value != nullptr && std::string_view(value) == "1";
}

/// NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
void pose_as_a_host(int local_rank) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  prefer("NCCL_HOSTID", fmt::format("{}/{}", host.data(), local_rank));
  prefer("NCCL_NET", "Socket");
  prefer("NCCL_P2P_DISABLE", "1");
  prefer("NCCL_SHM_DISABLE", "1");
}

}  // namespace

std::optional<std::string> why_no_gpu() {
  try {
    count_usable_gpus(load_cuda_api());
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

std::unique_ptr<Device> open_cuda_device(int local_rank, const std::string& interface) {
  if (const auto missing = why_no_gpu()) throw UsageError(*missing);
  refuse("NCCL_COMM_BLOCKING", "1");
  refuse("NCCL_LAUNCH_ORDER_IMPLICIT", "0");
  prefer("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  prefer("NCCL_RAS_ENABLE", "0");  // Its port is the same for every job on a host.
  if (!interface.empty()) prefer("NCCL_SOCKET_IFNAME", "=" + interface);
  if (shares_gpus()) pose_as_a_host(local_rank);

  const CudaApi api = load_cuda_api();
  const int count = count_usable_gpus(api);
  if (local_rank < 0 || (local_rank >= count && !shares_gpus())) {
    throw UsageError(fmt::format(
        "local rank {} has no GPU, since this host shows {}: start fewer ranks on it, or check "
        "CUDA_VISIBLE_DEVICES",
        local_rank, count));
  }
  return std::make_unique<CudaDevice>(api, local_rank % count);
}

}  // namespace stretto::detail
