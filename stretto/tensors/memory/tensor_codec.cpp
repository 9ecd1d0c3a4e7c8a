#include "stretto/tensors/tensor_codec.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include "stretto/runtime/error.hpp"
#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto::wire {

void Codec<at::Tensor>::write(Writer& out, const at::Tensor& tensor) {
  out.write(tensor.defined());
  if (!tensor.defined()) return;
  if (tensor.layout() != at::kStrided) {
    throw UsageError("a message holds a sparse tensor: send to_dense(), or its parts");
  }
  out.write(tensor.scalar_type());
  out.write(tensor.sizes().vec());
  if (out.only_measures()) return out.write(Buffer{.bytes = tensor.nbytes()});
  out.write(detail::as_buffer(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()));
}

at::Tensor Codec<at::Tensor>::read(Reader& in) {
  if (!in.read<bool>()) return {};
  const auto type = in.read<at::ScalarType>();
  const auto shape = in.read<std::vector<std::int64_t>>();
  const auto buffer = in.read<Buffer>();

  Reader::expect(type >= at::kByte && type < at::ScalarType::Undefined, "an unknown tensor type");
  std::uint64_t bytes = c10::elementSize(type);
  for (const std::int64_t extent : shape) {
    Reader::expect(
        extent >= 0 && !c10::mul_overflows(bytes, static_cast<std::uint64_t>(extent), &bytes),
        "an impossible tensor shape");
  }
  Reader::expect(bytes == buffer.bytes, "a tensor whose shape and size disagree");
  return bytes == 0 ? at::empty(shape, type) : detail::as_tensor(buffer, type).view(shape);
}

}  // namespace stretto::wire

namespace stretto::detail::inline runtime {

void Portable<at::Tensor>::write(wire::Writer& out, const at::Tensor& tensor) {
  out.write(tensor.defined() ? ValueTag::tensor : ValueTag::none);
  if (tensor.defined()) out.write(tensor);
}

at::Tensor Portable<at::Tensor>::read(ValueTag tag, wire::Reader& in) {
  if (tag == ValueTag::none) return {};
  expect_value(tag == ValueTag::tensor, "a tensor");
  return in.read<at::Tensor>();
}

}  // namespace stretto::detail::inline runtime
