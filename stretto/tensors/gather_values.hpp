// An all-gather of any value that can travel in a message, whatever its size on each rank.
#pragma once

#include <string>
#include <vector>

#include "stretto/runtime/wire.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto::detail::inline tensors {

std::vector<std::string> gather_bytes(const World& world, const std::string& own);

/// Returns every rank's value, by rank.
template <class T>
std::vector<T> gather_values(const World& world, const T& own) {
  std::vector<T> all;
  for (std::string& bytes : gather_bytes(world, wire::encode(own).bytes)) {
    all.push_back(wire::decode<T>({.bytes = std::move(bytes)}));
  }
  return all;
}

std::string broadcast_bytes(const World& world, const std::string& first);

template <class T>
T from_first_rank(const World& world, const T& own) {
  return wire::decode<T>(
      {.bytes = broadcast_bytes(world, world.rank() == 0 ? wire::encode(own).bytes : "")});
}

/// Runs `work` on every rank. Returns on all the message of the first rank's Error, if any threw.
std::optional<std::string> first_error(const World& world, const std::function<void()>& work);
/// The same, but every rank throws that message as a UsageError.
void refuse_on_every_rank(const World& world, const std::function<void()>& work);

}  // namespace stretto::detail::inline tensors
