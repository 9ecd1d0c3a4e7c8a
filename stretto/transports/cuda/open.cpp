// Finds out whether this machine's GPUs can be used, and sets NCCL up for them.
#include "stretto/transports/open.hpp"

#include <array>
#include <cstdlib>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/transports/cuda/cuda_device.hpp"
#include "stretto/transports/cuda/numa.hpp"
#include "stretto/transports/cuda/settings.hpp"

namespace stretto::detail::inline transports {
namespace {

/// 2.26 can hang in the non-blocking mode, and those before it cannot order launches.
constexpr int oldest_nccl = NCCL_VERSION(2, 27, 0);

constexpr const char* advice_on_binding =
    ". Slurm may hide the host's other GPUs from this rank, and NCCL needs them: start it with "
    "--gpus-per-node in place of --gpus-per-task, or add --gres-flags=allow-task-sharing";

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
    throw UsageError(fmt::format("NCCL is version {}.{}, and Stretto needs 2.27 or newer",
                                 version / 10000, version / 100 % 100));
  }
  return count;
}

void prefer(const char* variable, const std::string& value) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): NCCL takes these settings in no other way.
  if (!nccl_setting(variable)) setenv(variable, value.c_str(), 0);
}

/// As NCCL reads a number.
bool is_on(const std::optional<std::string>& value) {
  return value && std::strtoll(value->c_str(), nullptr, 0) == 1;
}

bool has_flag(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

/// NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
void pose_as_a_host(Rank rank) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  prefer("NCCL_HOSTID", fmt::format("{}/{}", host.data(), rank));
  prefer("NCCL_NET", "Socket");
  prefer("NCCL_P2P_DISABLE", "1");
  prefer("NCCL_SHM_DISABLE", "1");
}

bool has_used_a_gpu(const CudaApi& api, int count) {
  for (int index = 0; index < count; ++index) {
    CUdevice device = 0;
    unsigned flags = 0;
    int is_active = 0;
    api.check(api.get_device(&device, index), "look at a GPU");
    api.check(api.query_context(device, &flags, &is_active), "look at a GPU");
    if (is_active != 0) return true;
  }
  return false;
}

/// NCCL reads the setting once, at the first launch in the process. If the program has used a GPU,
/// that launch may be past, and asking now would only seem to work.
bool ask_for_launch_order(const CudaApi& api, int count) {
  constexpr const char* variable = "NCCL_LAUNCH_ORDER_IMPLICIT";
  if (!has_used_a_gpu(api, count)) prefer(variable, "1");
  return is_on(nccl_setting(variable));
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

std::unique_ptr<Device> open_cuda_device(const GpuRequest& request) {
  if (const auto missing = why_no_gpu()) throw UsageError(*missing);
  if (is_on(nccl_setting("NCCL_COMM_BLOCKING"))) {
    throw UsageError(
        "NCCL_COMM_BLOCKING=1 would let ranks hang: take it out of the environment and of "
        "nccl.conf");
  }
  prefer("NCCL_RAS_ENABLE", "0");  // Its port is the same for every job on a host.
  if (!request.interface.empty()) prefer("NCCL_SOCKET_IFNAME", "=" + request.interface);
  const bool shares_gpus = has_flag(share_gpus_variable);
  if (shares_gpus) pose_as_a_host(request.rank);

  CudaApi api = load_cuda_api();
  if (request.is_bound_by_slurm) api.nccl_advice = advice_on_binding;
  const int count = count_usable_gpus(api);
  if (request.index < 0 || (request.index >= count && !shares_gpus)) {
    throw UsageError(fmt::format(
        "local rank {} has no GPU, since this host shows {}: start fewer ranks on it, or check "
        "CUDA_VISIBLE_DEVICES",
        request.index, count));
  }
  auto gpu =
      std::make_unique<CudaDevice>(api, request.index % count, ask_for_launch_order(api, count));
  if (has_flag(bind_numa_variable)) {
    bind_to_cores_near("/sys/bus/pci/devices/" + gpu->context()->pci_address());
  }
  return gpu;
}

}  // namespace stretto::detail::inline transports
