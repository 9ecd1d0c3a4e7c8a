// The gradient as one process would have it: summed over the ranks and averaged, with this rank's
// piece for each parameter that has one. OptimizerStep::settle() moves the sums of Gradients here.
// Which parameters have one is the same on every data rank.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "stretto/strategies/model/parameter_table.hpp"

namespace stretto::detail::inline strategies {

class SettledGradients {
 public:
  explicit SettledGradients(std::size_t parameters, double count = 0)
      : pieces_(parameters), counts_(parameters, count), spent_(parameters) {}

  bool is_empty() const;
  /// Whether any gradient is a mean that further passes of this step would join.
  bool is_open() const;
  /// Takes over new sums, which are `scale` times too large and have that `squared_norm`. Each
  /// gradient becomes a mean over `total(n)` items or ranks, where it was one over n.
  void add(std::vector<at::Tensor> sums, const std::function<double(double)>& total, double scale,
           double squared_norm);
  void divide_by(double divisor) { divisor_ *= divisor; }

  // A fused optimizer divides as it goes, and so takes these two.
  const std::vector<at::Tensor>& undivided() const { return pieces_; }
  double divisor() const { return divisor_; }
  /// That of the undivided pieces of all ranks, unless they may have changed.
  std::optional<double> squared_norm() const { return squared_norm_; }

  /// The caller may write to them.
  const std::vector<at::Tensor>& pieces();
  void set(Index parameter, at::Tensor piece);
  /// Zeroes or drops a gradient, whose mean then begins anew.
  void reset(Index parameter, bool keeps_zeros);
  bool is_spent(Index parameter) const { return spent_[parameter]; }

  /// After a step, its gradients can be read until the next backward pass, which does not add to
  /// them. Those of `others`, which another optimizer steps, stay as they are.
  void spend(const std::vector<Index>& others);
  void drop_spent();
  /// For pieces that lie in buffers which backward is about to use again.
  void move_out();
  void clear();

 private:
  std::vector<at::Tensor> pieces_;
  std::vector<double> counts_;
  std::vector<bool> spent_;
  double divisor_ = 1;
  std::optional<double> squared_norm_;
};

}  // namespace stretto::detail::inline strategies
