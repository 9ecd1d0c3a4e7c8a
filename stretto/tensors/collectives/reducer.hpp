// Builds every reduction of every type from the kernels that the collectives have, which are four
// reductions of eight types. Most others travel as a wider type, or are a sum that is then divided.
// For the rest, a rank collects all values and folds them itself.
#pragma once

#include <string>

#include <ATen/core/Tensor.h>

#include "stretto/transports/dtype.hpp"

namespace stretto::detail::inline tensors {

class Reducer {
 public:
  /// Throws UsageError if the reduction means nothing for that type.
  Reducer(at::ScalarType type, Reduction reduction, int ranks);

  /// True if no kernel can do it, and fold() must.
  bool needs_all_values() const;
  /// Combines the rows of a contiguous tensor, one for each rank.
  void fold(const at::Tensor& rows, const at::Tensor& result) const;

  /// What the kernel and its type do not say of the reduction. Empty if they say all.
  std::string note() const;
  DType dtype() const;
  Reduction kernel() const;
  /// The tensor as it travels: itself, or a copy.
  at::Tensor encode(const at::Tensor& tensor) const;
  /// Room for a result as it travels: the result itself, or a new tensor.
  at::Tensor room_for(const at::Tensor& result) const;
  /// False if what the kernel gives is the result already.
  bool needs_decoding() const;
  void decode(const at::Tensor& combined, const at::Tensor& result) const;

 private:
  bool flips_sign() const;

  at::ScalarType type_;
  Reduction reduction_;
  int ranks_;
  at::ScalarType travels_as_;
};

}  // namespace stretto::detail::inline tensors
