// A parameter's gradient lies in the engine, so code that reads or clears its `grad` would silently
// miss it. While the engine has one, `grad` is a decoy: it throws when read, and is missed if it is
// taken away.
#pragma once

#include <vector>

#include "stretto/strategies/model/parameter_table.hpp"

namespace stretto::detail::inline strategies {

/// Has the tensor's shape, type and device, and throws the message when its values are touched.
at::Tensor poisoned_grad_for(const at::Tensor& tensor, const std::string& message);

class PoisonedGrads {
 public:
  explicit PoisonedGrads(const ParameterTable& table);
  ~PoisonedGrads() { remove_all(); }
  PoisonedGrads(const PoisonedGrads&) = delete;
  PoisonedGrads& operator=(const PoisonedGrads&) = delete;

  /// Throws UsageError if it was planted before, and has been taken away.
  void plant(Index parameter);
  /// Throws UsageError if any has been taken away.
  void check_all() const;
  void remove_all();

 private:
  void check(Index parameter) const;

  const ParameterTable& table_;
  // By parameter.
  std::vector<at::Tensor> poisoned_grads_;
  std::vector<bool> planted_;
};

}  // namespace stretto::detail::inline strategies
