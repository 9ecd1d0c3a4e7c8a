// A parameter's gradient lies in the engine, so code that reads or clears its `grad` would silently
// miss it. So while the engine has a gradient, `grad` is a poisoned tensor: reading it throws, and
// the engine notices if it is cleared or replaced.
#pragma once

#include <vector>

#include "stretto/strategies/model/parameter_table.hpp"

namespace stretto::detail::inline strategies {

class PoisonedGrads {
 public:
  explicit PoisonedGrads(const ParameterTable& table);
  ~PoisonedGrads() { remove_all(); }
  PoisonedGrads(const PoisonedGrads&) = delete;
  PoisonedGrads& operator=(const PoisonedGrads&) = delete;

  /// Sets the parameter's `grad`. Throws UsageError if it was set before, and has been taken away.
  void install(Index parameter);
  /// Throws UsageError if any has been taken away.
  void check_all() const;
  void remove_all();

 private:
  void check(Index parameter) const;

  const ParameterTable& table_;
  // By parameter.
  std::vector<at::Tensor> poisoned_grads_;
  std::vector<bool> installed_;
};

}  // namespace stretto::detail::inline strategies
