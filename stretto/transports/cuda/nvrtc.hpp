// CUDA's run-time compiler, with which cuDNN builds its attention and LibTorch some operators.
//
// NVRTC opens a library of built-ins by name, and in PyTorch's wheel no search path leads there.
// `import torch` loads that library ahead. A program that only links LibTorch must do so itself.
#pragma once

#include <optional>
#include <string>

namespace stretto::detail::inline transports {

/// Loads the NVRTC that goes with this process's CUDA runtime. Returns its version, if it can then
/// compile a kernel. It needs no GPU.
std::optional<std::string> load_nvrtc();

}  // namespace stretto::detail::inline transports
