// NCCL's settings as NCCL will find them. A variable wins over its configuration files, so Stretto
// may set one of its own defaults only where those files are silent too.
#pragma once

#include <optional>
#include <string>

namespace stretto::detail::inline transports {

/// From the environment, else from $NCCL_CONF_FILE or ~/.nccl.conf, else from /etc/nccl.conf.
std::optional<std::string> nccl_setting(const std::string& name);
/// What one configuration file gives it.
std::optional<std::string> nccl_setting_in(const std::string& path, const std::string& name);

// The variables by which the launcher's flags reach the ranks' GPUs. Each is on if it is 1.

/// Ranks may outnumber the GPUs: local rank i takes GPU i modulo their number.
constexpr const char* share_gpus_variable = "STRETTO_SHARE_GPUS";
/// A rank runs only on the cores of its GPU's NUMA node.
constexpr const char* bind_numa_variable = "STRETTO_BIND_NUMA";

}  // namespace stretto::detail::inline transports
