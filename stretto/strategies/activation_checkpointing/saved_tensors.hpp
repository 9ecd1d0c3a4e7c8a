// Decides how autograd keeps the tensors that backward needs, as
// torch.autograd.graph.saved_tensors_hooks does in Python.
#pragma once

#include <cstdint>
#include <functional>

#include <ATen/core/Tensor.h>

namespace stretto::detail::inline strategies {

using UnpackHook = std::function<at::Tensor()>;
/// Takes a tensor that autograd would save, and returns what gives it back in backward.
using PackHook = std::function<UnpackHook(const at::Tensor&)>;

/// Applies to what this thread saves for as long as it lives. Of several, the innermost applies.
class SavedTensorHooks {
 public:
  explicit SavedTensorHooks(PackHook pack);
  ~SavedTensorHooks();
  SavedTensorHooks(const SavedTensorHooks&) = delete;
  SavedTensorHooks& operator=(const SavedTensorHooks&) = delete;

  /// Whether Python is in the process, whose own hooks these would hide.
  static bool hide_pythons();

 private:
  const PackHook pack_;
  const PackHook* outer_;
};

/// A tensor without its graph. Autograd does not look for changes in place where there are hooks,
/// so get() does.
class SavedTensor {
 public:
  explicit SavedTensor(const at::Tensor& tensor);
  at::Tensor get() const;

 private:
  at::Tensor data_;
  std::int64_t version_;
};

}  // namespace stretto::detail::inline strategies
