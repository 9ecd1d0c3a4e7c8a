// The kinds of element that collectives can combine, and the ways to combine them.
#pragma once

#include <cstddef>
#include <string_view>

namespace stretto {

enum class Reduction { sum, product, min, max };

}  // namespace stretto

namespace stretto::detail::inline transports {

enum class DType { uint8, int8, int32, int64, float16, bfloat16, float32, float64 };

std::size_t size_of(DType dtype);
std::string_view name_of(DType dtype);

}  // namespace stretto::detail::inline transports
