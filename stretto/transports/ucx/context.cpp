#include "stretto/transports/ucx/context.hpp"

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include <dlfcn.h>
#include <fmt/format.h>
#include <ucs/debug/debug.h>

namespace stretto::detail::inline transports {
namespace {

bool is_set(const std::string& setting) { return std::getenv(("UCX_" + setting).c_str()); }

void restore_signal(int signal) {
  struct sigaction action{};
  Dl_info handler{};
  if (sigaction(signal, nullptr, &action) == 0 &&
      dladdr(reinterpret_cast<void*>(action.sa_sigaction), &handler) != 0 &&
      std::string_view(handler.dli_fname).find("libucs") != std::string_view::npos) {
    ucs_debug_disable_signal(signal);
  }
}

/// UCX takes signals as it loads. Undoing that any later would undo the program's handlers too.
[[gnu::constructor]] void restore_signals() {
  if (!is_set("DEBUG_SIGNO")) restore_signal(SIGHUP);
  if (is_set("HANDLE_ERRORS")) return;
  for (const int signal : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) restore_signal(signal);
}

/// UCX has one list for interfaces and RDMA ports, and naming an interface must not rule RDMA out.
std::string with_rdma_ports(std::string devices) {
  namespace fs = std::filesystem;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator("/sys/class/infiniband", absent)) {
    if (!fs::exists(device / "device/infiniband_verbs", absent) ||
        !fs::exists("/dev/infiniband", absent)) {
      continue;
    }
    for (const fs::path& port : fs::directory_iterator(device / "ports", absent)) {
      devices += fmt::format(",{}:{}", device.filename().string(), port.filename().string());
    }
  }
  return devices;
}

bool is_bridge(const std::string& interface) {
  std::error_code absent;
  return std::filesystem::exists(fmt::format("/sys/class/net/{}/bridge", interface), absent);
}

}  // namespace

void check_ucx(ucs_status_t status, std::string_view action) {
  if (status == UCS_OK) return;
  throw Error(fmt::format("UCX could not {}: {}", action, ucs_status_string(status)));
}

bool may_open_port(const UcxOptions& options) {
  return !options.single_host || options.has_independent_ranks || is_set("TLS");
}

UcxContext open_ucx_context(const UcxOptions& options) {
  ucp_config_t* config = nullptr;
  check_ucx(ucp_config_read(nullptr, nullptr, &config), "read its UCX_* variables");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> release(config, &ucp_config_release);
  const auto prefer = [config](const std::string& setting, const std::string& value) {
    if (is_set(setting)) return;
    check_ucx(ucp_config_modify(config, setting.c_str(), value.c_str()), "set " + setting);
  };

  // Without this, endpoints that report a peer's failure use TCP in place of shared memory. Over
  // shared memory UCX is still slow to notice a dead peer, so that is left to the coordinator.
  prefer("MM_ERROR_HANDLING", "y");
  // Without this, they also pass over the single copy of "cma" for two copies through a queue. With
  // it, large calls in ordinary pages are slower (15-20 ms against 11-14, in one run each), but the
  // loop takes a fifth less of a medium FSDP step.
  prefer("CMA_MEMORY_INVALIDATE", "y");
  // Below 64 KiB, two copies cost less than waiting for the receiver.
  prefer("RNDV_THRESH", "intra:64k,inter:auto");
  // UCX warns of the settings above if the user's UCX_TLS has no shared memory.
  if (is_set("TLS") || options.is_independent) prefer("WARN_INVALID_CONFIG", "n");
  // "posix" crashes if /dev/shm fills, and a rank that is killed as it starts leaves a file there
  // that names no owner. "sysv" does the same work, and the agent can find what it leaves.
  if (options.single_host) {
    prefer("TLS", fmt::format("{}{}cma,self", options.is_independent ? "" : "sysv,",
                              options.has_independent_ranks ? "tcp," : ""));
    if (may_open_port(options)) prefer("NET_DEVICES", "lo");
  } else {
    // Only host memory is sent, and the transports for a GPU's may open a context on any.
    prefer("TLS", fmt::format("^posix,{}cuda,rc_gda", options.is_independent ? "sysv,xpmem," : ""));
    if (!options.interface.empty()) {
      prefer("NET_DEVICES", with_rdma_ports(options.interface));
      // UCX passes over bridges, to keep off Docker's. This one is known to lead somewhere.
      if (is_bridge(options.interface)) prefer("TCP_BRIDGE_ENABLE", "y");
    }
  }

  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES;
  parameters.features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  check_ucx(ucp_init(&parameters, config, &context), "start (check UCX_TLS and UCX_NET_DEVICES)");
  return {context, &ucp_cleanup};
}

}  // namespace stretto::detail::inline transports
