// The kinds of element that collectives can combine, and the ways to combine them.
#pragma once

#include <cstddef>
#include <string_view>

namespace stretto {

/// `average` rounds integers toward zero. The last three are for integers and bool.
enum class Reduction { sum, product, min, max, average, bit_and, bit_or, bit_xor };

}  // namespace stretto

namespace stretto::detail::inline transports {

enum class DType { uint8, int8, int32, int64, float16, bfloat16, float32, float64 };

/// Whether both back ends have a kernel for it. Communicator builds the others from these.
constexpr bool has_kernel(Reduction reduction) { return reduction <= Reduction::max; }

std::size_t size_of(DType dtype);
std::string_view name_of(DType dtype);
std::string_view name_of(Reduction reduction);

}  // namespace stretto::detail::inline transports
