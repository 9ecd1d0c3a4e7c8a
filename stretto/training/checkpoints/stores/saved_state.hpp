// All that a rank saves and loads: its engines' state, the program's own, and LibTorch's
// generators, under the names that they have in a checkpoint.
#pragma once

#include <map>
#include <set>

#include <ATen/ops/scalar_tensor.h>

#include "stretto/strategies/engine/state.hpp"
#include "stretto/training/checkpointer.hpp"
#include "stretto/training/checkpoints/format/contents.hpp"

namespace stretto::detail::inline training {

class SavedState {
 public:
  struct Value {
    std::function<at::Tensor()> get;
    std::function<void(const at::Tensor&)> set;
    bool is_per_rank = false;
    Checkpointer::Regroup regroup;
    /// If the checkpoint lacks it, it keeps its present value.
    bool is_optional = false;
  };

  /// Without `has_generators`, loading leaves LibTorch's as they are.
  explicit SavedState(World world, bool has_generators = true)
      : world_(std::move(world)), has_generators_(has_generators) {}

  /// The first engine has no name.
  void add(const std::string& name, Engine& engine);
  void add(const std::string& name, Value value);

  struct Steps {
    std::optional<StepResult> of_first_engine;
    /// False if some gradient was not finite, and no loss scale explains that.
    bool are_sound = true;
  };
  /// What the engines have done since the last call.
  Steps take_steps() const;
  /// Roughly how many bytes this rank saves.
  std::uint64_t bytes() const;
  /// What this rank saves. Every rank calls it. The engines' next updates wait for `read`.
  std::vector<StateTensor> to_save(const Future<>& read) const;
  /// The tensors that this rank loads from a state that `ranks` ranks saved. Every rank calls it,
  /// and all throw a UsageError if the contents do not fit this program.
  std::vector<StateTensor> to_load(const Contents& contents, int ranks) const;
  /// Calls `fill` while the engines allow writes to the tensors of to_load().
  void load(const std::function<void()>& fill) const;

 private:
  class Variants;
  using PrefixOf = std::function<std::string(const std::string& own)>;

  std::vector<StateTensor> of_engines(const PrefixOf& stored_prefix) const;
  std::vector<StateTensor> reduction_timings() const;
  void add_wanted(const std::string& name, const Value& value, const Contents& contents, int ranks,
                  std::vector<StateTensor>& wanted) const;
  void expect_no_other(const Contents& contents, const std::set<std::string>& prefixes,
                       const std::vector<StateTensor>& wanted) const;

  World world_;
  bool has_generators_;
  /// By prefix.
  std::map<std::string, EngineState> engines_;
  std::map<std::string, Value> values_;
};

// The variable must outlive the result.

template <class Number>
SavedState::Value number_at(Number& value) {
  return {
      .get = [&value] { return at::scalar_tensor(value, c10::CppTypeToScalarType<Number>::value); },
      .set = [&value](const at::Tensor& loaded) { value = loaded.item<Number>(); }};
}
SavedState::Value text_at(std::string& value);

/// Marks a value that older checkpoints may lack.
inline SavedState::Value optional_value(SavedState::Value value) {
  value.is_optional = true;
  return value;
}

struct CheckpointerAccess {
  /// Loads again what restore() has loaded. Call it before the first step.
  static void restore_again(Checkpointer& checkpointer);
  /// Adds a value by its getter and setter, where there is no variable to refer to.
  static void add(Checkpointer& checkpointer, const std::string& name, SavedState::Value value);
  /// Says whether the program itself finds the last step free of divergence. The engines' view
  /// counts too. Every rank must give the same.
  static void set_sound(Checkpointer& checkpointer, bool is_sound);
  /// For a run that has diverged: discards the saves after `step`, and those since the loss began
  /// to rise. Returns the last step that may be resumed from. Every rank calls it.
  static std::int64_t discard_after(Checkpointer& checkpointer, std::int64_t step);
  /// As LossTrend::last_stable_step.
  static std::int64_t last_stable_step(const Checkpointer& checkpointer);
  /// Repeats `save` for a while, as Checkpointer::save() does, if it throws that the disk is full.
  /// It must throw alike on every rank.
  static void wait_for_room(Checkpointer& checkpointer, const std::function<void()>& save);
};

}  // namespace stretto::detail::inline training
