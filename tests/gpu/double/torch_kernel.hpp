// One of LibTorch's operators on the double: the CPU's kernel, on the same bytes. It runs in the
// caller's thread once its stream has come to it, which does not count as the host waiting.
#pragma once

#include <ATen/core/Tensor.h>

#include "tests/gpu/double/torch_device.hpp"

namespace stretto::gpu_double {

class Kernel {
 public:
  explicit Kernel(std::string name) : name_(std::move(name)) {}

  /// A CPU tensor that shares a GPU tensor's bytes. Touch it only inside run().
  at::Tensor operand(const at::Tensor& tensor, bool writes);
  std::optional<at::Device> device() const { return device_; }
  void run(const std::function<void()>& body);
  /// After run(), a GPU tensor with the values of one that the CPU's kernel returned.
  at::Tensor result(const at::Tensor& value) const;

 private:
  struct Operand {
    at::Tensor on_gpu;
    at::Tensor on_cpu;
    const void* bytes;
  };

  std::string name_;
  std::optional<at::Device> device_;
  std::vector<Operand> operands_;
  std::vector<Access> accesses_;
};

}  // namespace stretto::gpu_double
