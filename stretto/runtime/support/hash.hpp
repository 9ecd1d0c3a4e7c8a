// A hash that is the same on every rank and in every release. Seeds are derived with it, so
// changing it changes users' results.
#pragma once

#include <cstdint>
#include <string_view>

#include "stretto/runtime/wire.hpp"

namespace stretto::detail::inline runtime {

std::uint64_t hash_bytes(std::string_view bytes);

/// Hashes values that can travel in a message. Their types count as well as their values.
template <class... Ts>
std::uint64_t hash_of(const Ts&... values) {
  Packet packet;
  wire::Writer writer(&packet);
  (writer.write(values), ...);
  return hash_bytes(packet.bytes);
}

}  // namespace stretto::detail::inline runtime
