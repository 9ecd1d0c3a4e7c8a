// The double as LibTorch's accelerator, on the device type that LibTorch keeps for outsiders. As
// with CUDA, each thread has a current device and stream, and backward runs on autograd's own
// thread.
#pragma once

#include <ATen/core/Generator.h>

#include "tests/gpu/double/machine.hpp"

namespace stretto::gpu_double {

constexpr auto device_type = at::kPrivateUse1;

Stream& stream_of(const Machine::Lock& machine, const c10::Stream& stream);
/// The calling thread's.
Stream& current_stream(const Machine::Lock& machine, at::Device device);
/// Blocks the host until the stream is empty, and counts that.
void synchronise(const c10::Stream& stream, const std::string& what);

/// Moves the generator on, and returns the seed of one kernel's numbers.
std::uint64_t draw_seed(const at::Generator& generator);

}  // namespace stretto::gpu_double
