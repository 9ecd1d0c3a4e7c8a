#include "stretto/training/data/batches.hpp"

#include <algorithm>
#include <utility>

#include <torch/types.h>

#include "stretto/tensors/staging.hpp"

namespace stretto::detail {

Microbatches microbatches_of(const Samples& samples, std::vector<std::int64_t> chosen,
                             std::int64_t size, at::Device device) {
  const std::int64_t count = (std::ssize(chosen) + size - 1) / size;
  auto load = [&samples, chosen = std::move(chosen), size, device](std::int64_t index) {
    const std::int64_t first = index * size;
    const std::int64_t length = samples.seq_len() + 1;
    at::Tensor rows = at::empty({std::min(size, std::ssize(chosen) - first), length}, at::kLong);
    for (std::int64_t row = 0; row < rows.size(0); ++row) {
      samples.read(chosen[first + row], {rows.data_ptr<std::int64_t>() + (row * length),
                                         static_cast<std::size_t>(length)});
    }
    rows = upload(rows, device);
    return Microbatch{{rows.slice(1, 0, -1).contiguous()}, {rows.slice(1, 1).contiguous()}};
  };
  return {count, std::move(load)};
}

}  // namespace stretto::detail
