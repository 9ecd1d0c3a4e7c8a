// NCCL's settings as NCCL will find them. A variable wins over its configuration files, so Stretto
// may set one of its own defaults only where those files are silent too.
#pragma once

#include <optional>
#include <string>

namespace stretto::detail {

/// From the environment, else from $NCCL_CONF_FILE or ~/.nccl.conf, else from /etc/nccl.conf.
std::optional<std::string> nccl_setting(const std::string& name);
/// What one configuration file gives it.
std::optional<std::string> nccl_setting_in(const std::string& path, const std::string& name);

}  // namespace stretto::detail
