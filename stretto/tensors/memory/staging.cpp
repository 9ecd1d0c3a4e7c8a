#include "stretto/tensors/staging.hpp"

#include <bit>

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include "stretto/tensors/rank_context.hpp"
#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline tensors {
namespace {

c10::Stream callers_stream(at::Device device) {
  return at::accelerator::getCurrentStream(device.index());
}

// A copy to pageable memory would wait inside the driver, where it can hold up other threads'
// calls.
at::Tensor fetch(const at::Tensor& value, const c10::Stream& stream) {
  const c10::StreamGuard guard(stream);
  const at::Tensor copy = at::empty(value.sizes(), at::dtype(value.dtype()).pinned_memory(true));
  copy.copy_(value, /*non_blocking=*/true);
  stream.synchronize();
  return copy;
}

}  // namespace

at::Tensor upload(const at::Tensor& value, at::Device device) {
  if (device.is_cpu() || !value.is_cpu() || value.requires_grad() || value.layout() != at::kStrided)
    return value.to(device);
  // One for the rank's one device, because LibTorch caches memory for each stream apart.
  static const c10::Stream uploads = pooled_stream_on(device);
  const c10::Stream callers = callers_stream(device);
  const c10::StreamGuard guard(uploads);
  const at::Tensor copy = value.contiguous().pin_memory().to(device, /*non_blocking=*/true);
  c10::Event copied(device.type());
  copied.record(uploads);
  copied.block(callers);
  copy.record_stream(callers);
  return copy;
}

at::Tensor download(RankContext& rank_context, const at::Tensor& value) {
  if (value.is_cpu()) return value;
  FlightRecorder& recorder = rank_context.runtime().collectives().recorder();
  recorder.set_waiting(true);
  at::Tensor copy = fetch(value, callers_stream(value.device()));
  if (const auto cause = rank_context.runtime().system().ended().error())
    std::rethrow_exception(cause);
  recorder.set_waiting(false);
  return copy;
}

at::Tensor pinned_tensor(RankContext& rank_context, std::int64_t count, at::ScalarType type) {
  if (rank_context.device().is_cpu()) return at::empty({count}, type);
  const std::size_t bytes = count * c10::elementSize(type);
  const Buffer roomy = Buffer::allocate(bytes + (2 * page_bytes));
  const std::size_t gap = page_bytes - (std::bit_cast<std::uintptr_t>(roomy.data) % page_bytes);
  return as_tensor(rank_context.runtime().device().pin(roomy.slice(gap, bytes)), type);
}

BackgroundReader::BackgroundReader(at::Device device) : written_(device.type()) {
  if (device.is_cpu()) return;
  written_.record(callers_stream(device));
  stream_ = pooled_stream_on(device);
}

at::Tensor BackgroundReader::read(const at::Tensor& value) {
  if (value.is_cpu()) return value;
  written_.block(*stream_);
  return fetch(value, *stream_);
}

void BackgroundReader::read_into(const std::vector<std::pair<at::Tensor, at::Tensor>>& copies) {
  const c10::OptionalStreamGuard guard(stream_);
  if (stream_) written_.block(*stream_);
  for (const auto& [from, to] : copies) to.copy_(from, /*non_blocking=*/true);
  if (stream_) stream_->synchronize();
}

}  // namespace stretto::detail::inline tensors
