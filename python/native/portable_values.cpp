#include "python/native/portable_values.hpp"

#include <torch/csrc/autograd/python_variable.h>

#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto::python {
namespace {

using detail::Portable;
using detail::ValueTag;

constexpr std::size_t deepest_nesting = 32;
/// Giving up the GIL for a smaller copy would cost more than the copy.
constexpr std::size_t bytes_to_release_for = std::size_t{1} << 18;

py::object pickling(const char* function) {
  return py::module_::import("stretto._actors.pickling").attr(function);
}

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.is_meta();
}

bool is_container(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_CheckExact(object) || PyDict_CheckExact(object);
}

/// A copy, since another thread may change the original while a tensor is copied.
py::tuple items_of(py::handle container) {
  return {PyDict_CheckExact(container.ptr()) ? container.attr("items")()
                                             : py::reinterpret_borrow<py::object>(container)};
}

at::Tensor host_copy_of(const at::Tensor& tensor) {
  std::optional<py::gil_scoped_release> released;
  if (tensor.nbytes() >= bytes_to_release_for) released.emplace();
  const at::NoGradGuard no_grad;
  return detail::as_tensor(Buffer::allocate(tensor.nbytes()), tensor.scalar_type())
      .view(tensor.sizes())
      .copy_(tensor);
}

/// How many of its parts would each be pickled.
std::size_t count_objects(py::handle value, std::size_t depth) {
  PyObject* const object = value.ptr();
  if (value.is_none() || PyBool_Check(object) || PyFloat_CheckExact(object) ||
      PyLong_CheckExact(object) || PyUnicode_CheckExact(object) || THPVariable_Check(object)) {
    return 0;
  }
  if (!is_container(object)) return 1;
  if (depth == deepest_nesting) return 2;
  std::size_t count = 0;
  for (const py::handle item : items_of(value)) {
    if (count < 2) count += count_objects(item, depth + 1);
  }
  return count;
}

class ValueWriter {
 public:
  explicit ValueWriter(wire::Writer& out) : out_(out) {}

  // Only the exact types, so that a subclass arrives as itself.
  void write(py::handle value) {
    PyObject* const object = value.ptr();
    if (value.is_none()) return out_.write(ValueTag::none);
    if (PyBool_Check(object)) return Portable<bool>::write(out_, object == Py_True);
    if (PyFloat_CheckExact(object)) return Portable<double>::write(out_, PyFloat_AsDouble(object));
    if (PyLong_CheckExact(object) && write_integer(object)) return;
    if (PyUnicode_CheckExact(object) && write_text(object)) return;
    if (Py_IS_TYPE(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)) &&
        is_dense(THPVariable_Unpack(object))) {
      return Portable<at::Tensor>::write(out_, host_copy_of(THPVariable_Unpack(object)));
    }
    const bool is_plain = is_container(object) && (is_inside_ || !may_share_parts(value));
    is_plain ? write_container(value) : write_other(value);
  }

 private:
  bool write_integer(PyObject* object) {
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) Portable<std::int64_t>::write(out_, number);
    return overflow == 0;
  }

  /// False if it is not UTF-8, as a file's name need not be.
  bool write_text(PyObject* object) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(object, &size);
    text ? Portable<std::string>::write(out_, std::string(text, size)) : PyErr_Clear();
    return text != nullptr;
  }

  void write_container(py::handle value) {
    const bool is_map = PyDict_CheckExact(value.ptr());
    const py::tuple items = items_of(value);
    out_.write(is_map                           ? ValueTag::map
               : PyList_CheckExact(value.ptr()) ? ValueTag::list
                                                : ValueTag::tuple);
    out_.write<std::uint64_t>(items.size());
    is_inside_ = true;
    for (const py::handle item : items) {
      if (!is_map) {
        write(item);
        continue;
      }
      for (const py::handle half : item) write(half);
    }
  }

  void write_other(py::handle value) {
    const py::object plain = pickling("plain_tensor")(value);
    if (!plain.is_none()) return write(plain);
    const py::tuple pickled = pickling("dumps")(value);
    out_.write(ValueTag::pickled);
    out_.write(pickled[0].cast<std::string>());
    ValueWriter(out_).write(pickled[1]);
  }

  wire::Writer& out_;
  bool is_inside_ = false;
};

}  // namespace

bool may_share_parts(py::handle value) { return count_objects(value, 0) > 1; }

void write_value(wire::Writer& out, py::handle value) { ValueWriter(out).write(value); }

py::object read_value(ValueTag tag, wire::Reader& in) {
  switch (tag) {
    case ValueTag::none:
      return py::none();
    case ValueTag::boolean:
      return py::bool_(in.read<bool>());
    case ValueTag::integer:
      return py::int_(in.read<std::int64_t>());
    case ValueTag::real:
      return py::float_(in.read<double>());
    case ValueTag::text:
      return py::str(in.read<std::string>());
    case ValueTag::tensor:
      return py::cast(in.read<at::Tensor>());
    case ValueTag::list:
    case ValueTag::tuple: {
      py::list items;
      for (auto left = in.read_count(); left > 0; --left) items.append(read_value(in));
      return tag == ValueTag::list ? py::object(items) : py::tuple(items);
    }
    case ValueTag::map: {
      py::object items = py::dict();
      for (auto left = in.read_count(); left > 0; --left) {
        const py::object key = read_value(in);
        items[key] = read_value(in);
      }
      return items;
    }
    case ValueTag::pickled: {
      const py::bytes bytes(in.read<std::string>());
      return pickling("loads")(bytes, read_value(in));
    }
    default:
      throw Error("a message holds a value of an unknown kind");
  }
}

}  // namespace stretto::python
