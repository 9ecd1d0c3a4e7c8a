#include "stretto/training/formats/dtypes.hpp"

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline training {
namespace {

constexpr auto spellings = std::to_array<std::pair<at::ScalarType, std::string_view>>({
    {at::kBool, "BOOL"},
    {at::kByte, "U8"},
    {at::kChar, "I8"},
    {at::kFloat8_e4m3fn, "F8_E4M3"},
    {at::kFloat8_e5m2, "F8_E5M2"},
    {at::kUInt16, "U16"},
    {at::kShort, "I16"},
    {at::kHalf, "F16"},
    {at::kBFloat16, "BF16"},
    {at::kUInt32, "U32"},
    {at::kInt, "I32"},
    {at::kFloat, "F32"},
    {at::kUInt64, "U64"},
    {at::kLong, "I64"},
    {at::kDouble, "F64"},
});

}  // namespace

std::string safetensors_dtype(at::ScalarType type) {
  for (const auto& [own, spelling] : spellings) {
    if (own == type) return std::string(spelling);
  }
  throw UsageError(
      fmt::format("a tensor of {} cannot be saved: view it as real numbers", c10::toString(type)));
}

at::ScalarType torch_dtype(const std::string& dtype) {
  for (const auto& [own, spelling] : spellings) {
    if (spelling == dtype) return own;
  }
  throw UsageError(fmt::format("LibTorch has no type {:?}", dtype));
}

}  // namespace stretto::detail::inline training
