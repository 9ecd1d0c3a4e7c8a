#include "stretto/tensors/collectives/reducer.hpp"

#include <limits>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stretto/runtime/error.hpp"
#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto::detail::inline tensors {
namespace {

constexpr std::int64_t sign_bit = std::numeric_limits<std::int64_t>::min();

bool is_bitwise(Reduction reduction) { return reduction >= Reduction::bit_and; }
bool compares(Reduction reduction) {
  return reduction == Reduction::min || reduction == Reduction::max;
}

bool has_meaning(at::ScalarType type, Reduction reduction) {
  if (type == at::kBool) return reduction != Reduction::average;
  if (at::isIntegralType(type, /*includeBool=*/false)) return true;
  if (is_bitwise(reduction)) return false;
  return at::isComplexType(type) ? !compares(reduction) : at::isFloatingType(type);
}

at::ScalarType travelling_type(at::ScalarType type, Reduction reduction) {
  // The sum behind an average must not overflow where the average would not.
  const bool averages = reduction == Reduction::average;
  if (at::isFloat8Type(type) || (averages && type == at::kHalf)) return at::kFloat;
  if (averages && type == at::kComplexHalf) return at::kComplexFloat;
  if (!at::isIntegralType(type, /*includeBool=*/false)) return type;
  if (averages || type == at::kUInt32 || type == at::kUInt64) return at::kLong;
  return type == at::kShort || type == at::kUInt16 ? at::kInt : type;
}

}  // namespace

Reducer::Reducer(at::ScalarType type, Reduction reduction, int ranks)
    : type_(type),
      reduction_(reduction),
      ranks_(ranks),
      travels_as_(travelling_type(type, reduction)) {
  if (!has_meaning(type, reduction)) {
    throw UsageError(fmt::format("collectives cannot combine {} tensors by {}", c10::toString(type),
                                 name_of(reduction)));
  }
}

bool Reducer::needs_all_values() const {
  if (type_ == at::kBool) return reduction_ == Reduction::bit_xor;
  return is_bitwise(reduction_) || (at::isComplexType(type_) && reduction_ == Reduction::product);
}

void Reducer::fold(const at::Tensor& rows, const at::Tensor& result) const {
  if (result.numel() == 0) return;
  const at::Tensor table = rows.view({ranks_, -1});
  if (!is_bitwise(reduction_)) {
    const at::Tensor wide = table.to(at::promote_types(type_, at::kComplexFloat));
    result.copy_(wide.prod(0).view(result.sizes()));
    return;
  }
  const at::Tensor bytes = table.view(at::kByte);
  const at::Tensor first = bytes[0];
  for (int rank = 1; rank < ranks_; ++rank) {
    if (reduction_ == Reduction::bit_and) first.bitwise_and_(bytes[rank]);
    if (reduction_ == Reduction::bit_or) first.bitwise_or_(bytes[rank]);
    if (reduction_ == Reduction::bit_xor) first.bitwise_xor_(bytes[rank]);
  }
  result.copy_(table[0].view(result.sizes()));
}

std::string Reducer::note() const {
  if (has_kernel(reduction_) && find_dtype(type_)) return "";
  return fmt::format("{} of {}", name_of(reduction_), c10::toString(type_));
}

DType Reducer::dtype() const {
  return type_ == at::kBool ? DType::uint8 : dtype_of(c10::toRealValueType(travels_as_));
}

// As in PyTorch, the sum of bools is whether any is true.
Reduction Reducer::kernel() const {
  if (type_ != at::kBool) return reduction_ == Reduction::average ? Reduction::sum : reduction_;
  const bool is_any = reduction_ == Reduction::sum || reduction_ == Reduction::max ||
                      reduction_ == Reduction::bit_or;
  return is_any ? Reduction::max : Reduction::min;
}

// With their top bit flipped, unsigned numbers have the same order as signed ones.
bool Reducer::flips_sign() const { return type_ == at::kUInt64 && compares(reduction_); }

at::Tensor Reducer::encode(const at::Tensor& tensor) const {
  if (travels_as_ == type_) return tensor;
  const at::Tensor wide = room_for(tensor).copy_(tensor);
  return flips_sign() ? wide.bitwise_xor_(sign_bit) : wide;
}

at::Tensor Reducer::room_for(const at::Tensor& result) const {
  if (travels_as_ == type_) return result;
  return at::empty(result.sizes(), result.options().dtype(travels_as_));
}

bool Reducer::needs_decoding() const {
  return travels_as_ != type_ || reduction_ == Reduction::average;
}

void Reducer::decode(const at::Tensor& combined, const at::Tensor& result) const {
  if (flips_sign()) combined.bitwise_xor_(sign_bit);
  if (reduction_ == Reduction::average) {
    travels_as_ == at::kLong ? combined.div_(ranks_, "trunc") : combined.div_(ranks_);
  }
  if (!combined.is_same(result)) result.copy_(combined);
}

}  // namespace stretto::detail::inline tensors
