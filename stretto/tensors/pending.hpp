// The result of a collective that is still running.
#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

namespace stretto {

class [[nodiscard]] Pending {
 public:
  explicit Pending(std::function<at::Tensor()> finish) : finish_(std::move(finish)) {}

  /// Returns the result, or throws the job's failure. On a GPU it orders the caller's stream after
  /// the collective, and does not wait for the device.
  at::Tensor wait() {
    if (finish_) result_ = finish_();
    finish_ = nullptr;
    return result_;
  }

 private:
  std::function<at::Tensor()> finish_;
  at::Tensor result_;
};

}  // namespace stretto
