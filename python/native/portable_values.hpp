// Python's values in the encoding of stretto/runtime/portable.hpp. What that has no tag for is
// pickled, with its tensors beside the pickle. Call these with the GIL.
#pragma once

#include "python/native/interpreter.hpp"
#include "stretto/runtime/portable.hpp"

namespace stretto::python {

/// Tensors are copied, so the caller may change them at once.
void write_value(wire::Writer& out, py::handle value);
py::object read_value(detail::ValueTag tag, wire::Reader& in);

inline py::object read_value(wire::Reader& in) {
  return read_value(in.read<detail::ValueTag>(), in);
}
/// Whether it is nested deeply, or holds several objects, as a model and its optimizer. Such a
/// value is pickled as one, so that what its parts share stays shared.
bool may_share_parts(py::handle value);

}  // namespace stretto::python
