// LibTorch's types as safetensors spells them.
#pragma once

#include <string>

#include <c10/core/ScalarType.h>

namespace stretto::detail::inline training {

/// Both throw UsageError for a type that the other side lacks.
std::string safetensors_dtype(at::ScalarType type);
at::ScalarType torch_dtype(const std::string& dtype);

}  // namespace stretto::detail::inline training
