#include "stretto/runtime/support/hash.hpp"

#include <xxhash.h>

namespace stretto::detail::inline runtime {

std::uint64_t hash_bytes(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace stretto::detail::inline runtime
