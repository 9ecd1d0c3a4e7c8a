// Lets messages hold tensors. A contiguous CPU tensor is not copied, so leave it unchanged once it
// is sent. On another rank it arrives on the CPU, without its autograd history.
#pragma once

#include <ATen/core/Tensor.h>

#include "stretto/runtime/portable.hpp"

template <>
struct stretto::wire::Codec<at::Tensor> {
  static void write(Writer& out, const at::Tensor& tensor);
  static at::Tensor read(Reader& in);
};

template <>
struct stretto::detail::Portable<at::Tensor> {
  static void write(wire::Writer& out, const at::Tensor& tensor);
  static at::Tensor read(ValueTag tag, wire::Reader& in);
};
