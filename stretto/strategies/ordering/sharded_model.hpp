// A model's state as it lies across the ranks, and the Moves that act on it. A working rank and a
// rank that follows it run the same code for each move.
#pragma once

#include <optional>

#include "stretto/strategies/model/module_scan.hpp"
#include "stretto/strategies/optim/optimizer_step.hpp"
#include "stretto/strategies/ordering/uneven_join.hpp"

namespace stretto::detail {

class ShardedModel {
 public:
  ShardedModel(const World& world, const Optimizer& optimizer, const EngineOptions& options);
  ~ShardedModel();

  // Building: add and adopt each part of the model in turn, then seal.

  Survey& survey() { return survey_; }
  ParameterTable& table() { return context_.table; }
  /// Checks that all ranks have added the same parameters, and shards them.
  void adopt_new();
  void seal();

  const Context& context() const { return context_; }
  const Catalogue& catalogue() const { return *catalogue_; }
  /// For an actor of this engine, distinct from those of other engines on the rank.
  std::string actor_name(std::string_view kind) const;
  /// Of the data ranks.
  Lockstep& lockstep() { return lockstep_; }
  Weights& weights() { return weights_; }
  Gradients& gradients() { return *gradients_; }
  const Copies& copies() const { return *copies_; }
  Stepper& stepper() { return *stepper_; }

  /// Announces a move and makes it.
  void make(Move move);
  StepResult step(double lr);
  at::Tensor sum(const at::Tensor& values, std::optional<Index> summer = {},
                 Phase phase = Phase::forward);
  at::Tensor read(const std::string& name);
  void write(const std::string& name, const at::Tensor& value);

 private:
  void announce(Move move);
  std::string describe(const Move& move) const;
  void follow(const Move& move);
  StepResult take_step(double lr);
  at::Tensor add_up(const Move& move, at::Tensor values);
  /// Null if another stage has it.
  const at::Tensor* buffer_named(const std::string& name) const;
  void agree_on_buffers(Rank source);

  Context context_;
  const Optimizer optimizer_;
  Lockstep& everyone_;
  Lockstep& lockstep_;
  std::uint64_t number_;
  Survey survey_;
  Index checked_parameters_ = 0;
  Weights weights_;
  std::optional<Catalogue> catalogue_;
  std::optional<Copies> copies_;
  std::optional<Gradients> gradients_;
  std::optional<Stepper> stepper_;
  std::string actor_name_;
};

}  // namespace stretto::detail
