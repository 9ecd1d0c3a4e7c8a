// Copies between the host and a GPU that hold up neither: through pinned memory, and on a stream
// beside the one that computes. On the CPU they copy nothing.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

namespace stretto::detail::inline tensors {

class RankContext;

/// The host does not wait, and the caller's stream waits only for this copy. Unless `value` is
/// pinned already, it may be changed at once.
at::Tensor upload(const at::Tensor& value, at::Device device);

/// Waits for all that the caller's stream has been given. Throws if the rank has failed meanwhile,
/// since a collective that was aborted leaves any bytes.
at::Tensor download(RankContext& rank_context, const at::Tensor& value);

/// An uninitialised host tensor, pinned if the rank has a GPU. LibTorch's own pinned allocator
/// would round its size up to a power of two. Freeing it waits for the device.
at::Tensor pinned_tensor(RankContext& rank_context, std::int64_t count, at::ScalarType type);

/// Copies tensors to the host from a background thread, which must have called
/// RankContext::adopt_thread. It sees the values that the maker's stream had reached when the
/// reader was made. Later work on that stream runs meanwhile, and must not write to the tensors.
class BackgroundReader {
 public:
  explicit BackgroundReader(at::Device device);
  at::Tensor read(const at::Tensor& value);
  /// Copies each tensor into the CPU tensor beside it, and waits once for all. Pin those.
  void read_into(const std::vector<std::pair<at::Tensor, at::Tensor>>& copies);

 private:
  c10::Event written_;
  std::optional<c10::Stream> stream_;
};

}  // namespace stretto::detail::inline tensors
