// Keeps a process near its GPU. Memory comes from the node that first touches it, so the cores
// decide where offloaded state and snapshots lie too.
#pragma once

#include <filesystem>

namespace stretto::detail::inline transports {

/// Confines every thread to those of its cores that lie near a PCI device, given the device's
/// folder in sysfs. A thread that has none of them stays where it is.
void bind_to_cores_near(const std::filesystem::path& device);

}  // namespace stretto::detail::inline transports
