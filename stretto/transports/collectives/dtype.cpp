#include "stretto/transports/dtype.hpp"

#include <array>

namespace stretto::detail::inline transports {
namespace {

struct Traits {
  std::string_view name;
  std::size_t bytes;
};

/// In the order of DType.
constexpr std::array<Traits, 8> traits{{{"uint8", 1},
                                        {"int8", 1},
                                        {"int32", 4},
                                        {"int64", 8},
                                        {"float16", 2},
                                        {"bfloat16", 2},
                                        {"float32", 4},
                                        {"float64", 8}}};

/// In the order of Reduction.
constexpr std::array reduction_names{"sum",     "product", "min",    "max",
                                     "average", "bit_and", "bit_or", "bit_xor"};

}  // namespace

std::size_t size_of(DType dtype) { return traits.at(static_cast<std::size_t>(dtype)).bytes; }
std::string_view name_of(DType dtype) { return traits.at(static_cast<std::size_t>(dtype)).name; }

std::string_view name_of(Reduction reduction) {
  return reduction_names.at(static_cast<std::size_t>(reduction));
}

}  // namespace stretto::detail::inline transports
