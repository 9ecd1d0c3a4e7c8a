// Every operator of LibTorch on the double, with CUDA's rules for what may be mixed and what makes
// the host wait.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "tests/gpu/double/torch_kernel.hpp"

namespace stretto::gpu_double {
namespace {

constexpr c10::DispatchKeySet cpu_key(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet gpu_key(c10::DispatchKey::PrivateUse1);

c10::Stream stream_on(at::Device device) {
  return at::accelerator::getCurrentStream(device.index());
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (std::size_t index = 0; index < list.size(); ++index) {
    list.set(index, map_tensors(list.get(index), change));
  }
  return list;
}

// The CPU's generator lends its kernel the numbers, and is left as it was.
void with_seed(std::uint64_t seed, const std::function<void()>& body) {
  at::Generator lender = at::detail::getDefaultCPUGenerator();
  const auto restore =
      c10::make_scope_exit([&, state = lender.get_state()] { lender.set_state(state); });
  lender.set_current_seed(seed);
  body();
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::is_set_to") {
    return op.redispatchBoxed(cpu_key, stack);  // These touch no element.
  }

  Kernel kernel(name);
  const bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  bool waits = !indexes && (op.hasTag(at::Tag::data_dependent_output) ||
                            op.hasTag(at::Tag::dynamic_output_shape));
  const bool takes_cpu_scalars = op.hasTag(at::Tag::pointwise) || name.ends_with("fill_");
  std::optional<at::Generator> generator;
  auto next = stack->end() - std::ssize(schema.arguments());
  for (const c10::Argument& argument : schema.arguments()) {
    c10::IValue& value = *next++;
    if (value.isGenerator()) generator = std::exchange(value, {}).toGenerator();
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    value = map_tensors(value, [&](const at::Tensor& tensor) {
      waits |= argument.name() == "indices" && indexes &&
               (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
      if (!tensor.is_cpu()) return kernel.operand(tensor, writes);
      const bool is_scalar = tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
                             (takes_cpu_scalars && tensor.dim() == 0);
      TORCH_CHECK(!writes && (is_scalar || indexes),
                  "Expected all tensors to be on the same device, but ", name, " got its ",
                  argument.name(), " on the CPU");
      return tensor;
    });
  }
  TORCH_CHECK(kernel.device(), "the GPU double has no ", name);

  kernel.run([&] {
    const auto call = [&] { op.redispatchBoxed(cpu_key, stack); };
    if (!op.hasTag(at::Tag::nondeterministic_seeded)) return call();
    with_seed(draw_seed(generator.value_or(at::globalContext().defaultGenerator(*kernel.device()))),
              call);
  });
  for (auto result = stack->end() - std::ssize(schema.returns()); result != stack->end();
       ++result) {
    *result = map_tensors(*result, [&](const at::Tensor& tensor) { return kernel.result(tensor); });
  }
  if (waits) synchronise(stream_on(*kernel.device()), name);
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const at::Device device = from.is_cpu() ? to.device() : from.device();
  const at::Tensor& host = from.is_cpu() ? from : to;
  const bool is_asynchronous = !host.is_cpu() || (non_blocking && host.is_pinned());
  if (to.numel() == 0) return to;
  if (host.is_cpu() && is_asynchronous && from.dtype() == to.dtype() &&
      from.numel() == to.numel() && from.is_contiguous() && to.is_contiguous()) {
    at::getHostAllocator(device_type)->record_event(host.data_ptr(), nullptr, stream_on(device));
    const Machine::Lock machine;
    machine->copy(current_stream(machine, device), to.data_ptr(), from.const_data_ptr(),
                  to.nbytes());
    return to;
  }
  Kernel kernel("aten::copy_");
  const at::Tensor source = from.is_cpu() ? from : kernel.operand(from, false);
  const at::Tensor target = to.is_cpu() ? to : kernel.operand(to, true);
  kernel.run([&] { target.copy_(source); });
  if (!is_asynchronous) {
    synchronise(stream_on(device), to.is_cpu() ? "a copy to the host" : "a copy from the host");
  }
  return to;
}

at::Tensor empty(c10::IntArrayRef shape, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> is_pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(device_type));
  return at::detail::empty_generic(shape, c10::GetAllocator(device_type), gpu_key,
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*is_pinned*/) {
  const c10::DeviceGuard guard(device.value_or(device_type));
  return at::detail::empty_strided_generic(shape, strides, c10::GetAllocator(device_type), gpu_key,
                                           c10::dtype_or_default(type));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef shape,
                         std::optional<at::MemoryFormat> format) {
  const std::size_t bytes =
      at::detail::computeStorageNbytesContiguous(shape, self.itemsize(), self.storage_offset());
  const at::Storage& storage = self.storage();
  if (c10::multiply_integers(shape) > 0 && bytes > storage.nbytes()) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard guard(self.device());
    c10::DataPtr larger = storage.allocator()->allocate(bytes);
    if (storage.nbytes() > 0)
      storage.allocator()->copy_data(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  return at::_ops::resize_::redispatch(cpu_key, self, c10::fromIntArrayRefSlow(shape), format);
}

// A parameter may move between the CPU and a GPU in place.
bool may_take_data(const at::Tensor& self, const at::Tensor& from) {
  return self.layout() == from.layout();
}

// CUDA has no fused kernel for grouped heads in fp32.
std::int64_t choose_attention(const at::Tensor& queries, const at::Tensor& keys,
                              const at::Tensor& /*values*/,
                              const std::optional<at::Tensor>& /*mask*/, double /*dropout*/,
                              bool /*is_causal*/, std::optional<double> /*scale*/,
                              bool /*takes_groups*/) {
  using enum at::SDPBackend;
  if (queries.element_size() == 2) return static_cast<int>(flash_attention);
  return static_cast<int>(queries.size(1) == keys.size(1) ? efficient_attention : math);
}

void record_stream(at::Tensor& self, at::Stream stream) {
  at::getDeviceAllocator(device_type)->recordStream(self.storage().data_ptr(), stream);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  library.impl("_copy_from", &copy);
  library.impl("_fused_sdp_choice", &choose_attention);
  library.impl("record_stream", &record_stream);
  library.impl("_has_compatible_shallow_copy_type", &may_take_data);
  // Their portable forms are not what CUDA runs.
  for (const char* name : {"native_layer_norm", "convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
  }
}

// Otherwise the copy of a conjugate view would first make a copy of it.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}

}  // namespace stretto::gpu_double
