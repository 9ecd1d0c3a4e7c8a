#include "tests/gpu/double/torch_kernel.hpp"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>

namespace stretto::gpu_double {
namespace {

/// From its first element to its last.
Access extent_of(const at::Tensor& tensor, bool writes) {
  if (tensor.numel() == 0) return {};
  return {tensor.const_data_ptr(),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()),
          writes};
}

// It can be resized, as the `out` of an operator must be.
at::Tensor view_on_cpu(const at::Tensor& tensor) {
  const Access extent = extent_of(tensor, false);
  const at::Storage storage({}, extent.bytes,
                            {Machine::Lock()->bytes_at(extent.address, extent.bytes), at::kCPU},
                            at::getCPUAllocator(), /*resizable=*/true);
  const at::Tensor view = at::detail::make_tensor<at::TensorImpl>(
      at::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  return view;
}

}  // namespace

at::Tensor Kernel::operand(const at::Tensor& tensor, bool writes) {
  TORCH_CHECK(device_.value_or(tensor.device()) == tensor.device(), name_, " got two GPUs");
  device_ = tensor.device();
  accesses_.push_back(extent_of(tensor, writes));
  for (const Operand& known : operands_) {
    if (known.on_gpu.is_same(tensor)) return known.on_cpu;
  }
  const at::Tensor view = view_on_cpu(tensor);
  operands_.push_back({tensor, view, view.storage().data()});
  return view;
}

void Kernel::run(const std::function<void()>& body) {
  const auto has_ended = std::make_shared<std::atomic<bool>>(false);
  {
    Machine::Lock machine;
    Stream& stream = current_stream(machine, *device_);
    const Point start = machine->record(stream);
    machine->enqueue(stream, name_, accesses_, [has_ended] { return has_ended->load(); });
    machine.wait_until([&] { return Machine::advance(start); });
  }
  {
    const auto end = c10::make_scope_exit([&] { *has_ended = true; });
    body();
  }
  for (const auto& [on_gpu, on_cpu, bytes] : operands_) {
    if (on_cpu.storage().data() == bytes && on_cpu.sizes() == on_gpu.sizes() &&
        on_cpu.strides() == on_gpu.strides())
      continue;
    on_gpu.resize_(on_cpu.sizes());
    view_on_cpu(on_gpu).copy_(on_cpu.clone());
  }
}

at::Tensor Kernel::result(const at::Tensor& value) const {
  if (!value.defined()) return value;
  for (const Operand& known : operands_) {
    if (known.on_cpu.is_same(value)) return known.on_gpu;
  }
  const at::Tensor fresh = at::empty_like(value, value.options().device(device_));
  view_on_cpu(fresh).copy_(value);
  return fresh;
}

}  // namespace stretto::gpu_double
