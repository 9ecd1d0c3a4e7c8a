// What a rank computes on.
#pragma once

namespace stretto {

/// `automatic` takes a GPU if there is one that this build can use, and else the CPU.
enum class DeviceChoice { automatic, cpu, cuda };

}  // namespace stretto
