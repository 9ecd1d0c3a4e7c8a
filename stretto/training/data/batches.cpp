#include "stretto/training/data/batches.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include <torch/types.h>

#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/staging.hpp"

namespace stretto::detail::inline training {

Microbatches microbatches_of(const Samples& samples, std::vector<std::int64_t> chosen,
                             std::int64_t size, at::Device device,
                             std::optional<std::string>& problem) {
  const std::int64_t count = (std::ssize(chosen) + size - 1) / size;
  auto load = [&samples, &problem, chosen = std::move(chosen), size, device](std::int64_t index) {
    const std::int64_t first = index * size;
    const std::int64_t length = samples.seq_len() + 1;
    at::Tensor rows = at::empty({std::min(size, std::ssize(chosen) - first), length}, at::kLong);
    try {
      for (std::int64_t row = 0; !problem && row < rows.size(0); ++row) {
        samples.read(chosen[first + row], {rows.data_ptr<std::int64_t>() + (row * length),
                                           static_cast<std::size_t>(length)});
      }
    } catch (const UsageError& error) {
      problem = error.what();
    }
    if (problem) rows.zero_();
    rows = upload(rows, device);
    return Microbatch{{rows.slice(1, 0, -1).contiguous()}, {rows.slice(1, 1).contiguous()}};
  };
  return {count, std::move(load)};
}

Microbatches preloaded(const Microbatches& microbatches, const Mesh& mesh,
                       const std::optional<std::string>& problem) {
  const auto own = std::make_shared<std::map<std::int64_t, Microbatch>>();
  for (std::int64_t index = mesh.data.rank(); index < microbatches.count; index += mesh.data.size())
    own->emplace(index, microbatches.load(index));
  return {microbatches.count, [own, &problem, load = microbatches.load](std::int64_t index) {
            if (const auto found = own->find(index); found != own->end()) return found->second;
            Microbatch others = load(index);
            if (problem) throw Error(*problem);  // Its own rank has just read it well.
            return others;
          }};
}

void refuse_if_any(const World& world, const std::optional<std::string>& problem) {
  for (const auto& message : gather_values(world, problem)) {
    if (message) throw UsageError(*message);
  }
}

}  // namespace stretto::detail::inline training
