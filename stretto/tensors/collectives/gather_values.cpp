#include "stretto/tensors/gather_values.hpp"

#include <cstring>

#include <ATen/ATen.h>

namespace stretto::detail::inline tensors {

std::vector<std::string> gather_bytes(const World& world, const std::string& own) {
  if (world.size() == 1) return {own};
  const at::Tensor sizes = world.all_gather(at::tensor(std::int64_t{std::ssize(own)}));
  const at::Tensor padded = at::zeros({sizes.max().item<std::int64_t>() + 1}, at::kByte);
  std::memcpy(padded.data_ptr(), own.data(), own.size());
  const at::Tensor rows = world.all_gather(padded);
  std::vector<std::string> all;
  all.reserve(world.size());
  for (Rank rank = 0; rank < world.size(); ++rank) {
    all.emplace_back(static_cast<const char*>(rows[rank].const_data_ptr()),
                     sizes[rank].item<std::int64_t>());
  }
  return all;
}

std::string broadcast_bytes(const World& world, const std::string& first) {
  if (world.size() == 1) return first;
  const at::Tensor size = at::tensor(std::int64_t{std::ssize(first)});
  world.broadcast(size, 0);
  const at::Tensor bytes = at::zeros({size.item<std::int64_t>() + 1}, at::kByte);
  if (world.rank() == 0) std::memcpy(bytes.data_ptr(), first.data(), first.size());
  world.broadcast(bytes, 0);
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes() - 1};
}

std::optional<std::string> first_error(const World& world, const std::function<void()>& work) {
  std::optional<std::string> own;
  try {
    work();
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    own = error.what();
  }
  for (const auto& message : gather_values(world, own)) {
    if (message) return message;
  }
  return std::nullopt;
}

void refuse_on_every_rank(const World& world, const std::function<void()>& work) {
  if (const auto problem = first_error(world, work)) throw UsageError(*problem);
}

}  // namespace stretto::detail::inline tensors
