// Borrows LibTorch's global generators, which are what users' modules draw from, and leaves them
// as they were.
#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace stretto::detail::inline strategies {

/// The state of the CPU's generator and, if the device has one, of the device's.
class RandomState {
 public:
  explicit RandomState(at::Device device);
  void restore() const;
  void reseed(std::uint64_t key) const;
  std::vector<std::pair<at::Generator, at::Tensor>> states() const { return states_; }

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

class RandomGuard {
 public:
  /// Until it is destroyed, what is drawn depends on `key` alone.
  RandomGuard(at::Device device, std::uint64_t key) : outer_(device) { outer_.reseed(key); }
  /// Until it is destroyed, what is drawn is what was drawn after `earlier` was taken.
  RandomGuard(at::Device device, const RandomState& earlier) : outer_(device) { earlier.restore(); }
  ~RandomGuard() { outer_.restore(); }
  RandomGuard(const RandomGuard&) = delete;
  RandomGuard& operator=(const RandomGuard&) = delete;

 private:
  RandomState outer_;
};

}  // namespace stretto::detail::inline strategies
