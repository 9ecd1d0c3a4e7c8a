// The kinds of element that collectives can combine.
#pragma once

#include <cstddef>
#include <string_view>

namespace stretto::detail {

enum class DType { uint8, int8, int32, int64, float16, bfloat16, float32, float64 };

std::size_t size_of(DType dtype);
std::string_view name_of(DType dtype);

}  // namespace stretto::detail
