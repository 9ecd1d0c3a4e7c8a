// What every binding shares: the rules for the GIL, for errors, for Ctrl-C and for forked children.
//
// No call waits while it holds the GIL, and the loop's thread never takes it.
#pragma once

#include <memory>

#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "stretto/tensors/world.hpp"

namespace stretto::python {

/// Call it once, as the module is imported.
void embed();
/// From now on, Ctrl-C in a wait fails this job, since its ranks are then at no common point.
void fail_on_interrupt(const World& world);

/// Lasts for a call from Python, which it makes without the GIL. Throws in a forked child.
class Call {
 public:
  Call();

 private:
  std::optional<py::gil_scoped_release> released_;
};

using Released = py::call_guard<Call>;

/// Runs `work` without the GIL, and without looking for Ctrl-C. A forked child skips it, since it
/// has none of the threads that `work` would wait for.
void run_without_gil(const std::function<void()>& work);

struct Destroy {
  template <class T>
  void operator()(T* object) const {
    run_without_gil([object] { delete object; });
  }
};

/// For a class whose destructor may wait.
template <class T>
using Held = std::unique_ptr<T, Destroy>;

void bind_actors(py::module_& module);
void bind_backend(py::module_& module);
void bind_engine(py::module_& module);
void bind_shards(py::module_& module);

}  // namespace stretto::python
