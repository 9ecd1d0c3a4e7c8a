#include "stretto/tensors/tensor_buffer.hpp"

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/loop/embedder.hpp"

namespace stretto::detail::inline tensors {

Buffer as_buffer(const at::Tensor& tensor) {
  invariant(tensor.is_contiguous(), "only a contiguous tensor becomes a buffer");
  // The owner is the storage and not the tensor: the loop thread may be the one to drop it, and
  // must not free an autograd graph there.
  auto release = [storage = std::make_shared<at::Storage>(tensor.storage())](
                     void* /*data*/) mutable { embedder().release(std::move(storage)); };
  return {.data = static_cast<std::byte*>(tensor.data_ptr()),
          .bytes = tensor.nbytes(),
          .kind = tensor.is_cpu() ? MemoryKind::host : MemoryKind::device,
          .owner = std::shared_ptr<void>(tensor.data_ptr(), std::move(release))};
}

at::Tensor as_tensor(const Buffer& buffer, const at::TensorOptions& options) {
  const auto count = static_cast<std::int64_t>(buffer.bytes / options.dtype().itemsize());
  return at::for_blob(buffer.data, {count})
      .deleter([owner = buffer.owner](void* /*data*/) {})
      .options(options)
      .target_device(options.device())
      .make_tensor();
}

std::optional<DType> find_dtype(at::ScalarType type) {
  switch (type) {
    case at::kByte:
      return DType::uint8;
    case at::kChar:
      return DType::int8;
    case at::kInt:
      return DType::int32;
    case at::kLong:
      return DType::int64;
    case at::kHalf:
      return DType::float16;
    case at::kBFloat16:
      return DType::bfloat16;
    case at::kFloat:
      return DType::float32;
    case at::kDouble:
      return DType::float64;
    default:
      return std::nullopt;
  }
}

DType dtype_of(at::ScalarType type) {
  if (const std::optional<DType> dtype = find_dtype(type)) return *dtype;
  throw UsageError(fmt::format(
      "collectives cannot combine {} tensors: convert to an integer or floating type first",
      c10::toString(type)));
}

}  // namespace stretto::detail::inline tensors
