// A model's state as it lies across the ranks, and the Ops that act on it. apply() hands each op to
// the weights, the gradients or the optimizer step. A working rank and a rank that follows it run
// the same code there.
#pragma once

#include <optional>

#include "stretto/strategies/model/module_scan.hpp"
#include "stretto/strategies/optim/optimizer_step.hpp"
#include "stretto/strategies/ordering/uneven_join.hpp"
#include "stretto/strategies/sharding/auto_sharding.hpp"

namespace stretto::detail::inline strategies {

/// What shows a program its weights and gradients as whole tensors, and makes ops of their uses:
/// WatchedTensors in C++, and _shards.py in Python.
class Face {
 public:
  Face() = default;
  virtual ~Face() = default;
  Face(const Face&) = delete;
  Face& operator=(const Face&) = delete;

  /// Carries out an op that a peer has given to log_scripted().
  virtual void follow(const std::string& /*payload*/) {}
  /// Takes over what the program has assigned to its parameters, before the engine uses them.
  virtual void catch_up() {}
  /// The outermost unit has returned.
  virtual void after_units() {}
  /// Backward has added to a gradient.
  virtual void show_gradients() {}
  virtual void hide_gradients() {}
  /// Whether the program keeps PyTorch's rules: gradients outlast the step, and a rank may call the
  /// model alone without gradients.
  virtual bool has_pytorchs_rules() const { return false; }
};

/// What becomes of the gradient of a pass that a rank makes alone.
enum class Solo : std::uint8_t { holds, drops };

class ShardedModel {
 public:
  ShardedModel(const World& world, const Optimizer& optimizer, const EngineOptions& options);
  ~ShardedModel();

  // To build it, scan and shard each part of the model in turn, and then call finalize().

  ModuleScan& scan() { return scan_; }
  ParameterTable& table() { return context_.table; }
  /// Checks that all ranks have added the same parameters, and shards them.
  void shard_new_parameters();
  void finalize();
  void set_face(std::unique_ptr<Face> face) { face_ = std::move(face); }

  const EngineContext& context() const { return context_; }
  const ParameterIndex& parameter_index() const { return *parameter_index_; }
  /// Its number among the engines of its data ranks.
  std::uint64_t number() const { return number_; }
  /// A name for an actor of this engine, which differs from those of other engines on the rank.
  std::string actor_name(std::string_view kind) const;
  /// The join among the data ranks.
  UnevenJoin& uneven_join() { return uneven_join_; }
  Face& face() { return *face_; }
  Weights& weights() { return weights_; }
  Gradients& gradients() { return *gradients_; }
  const ReplicatedParameters& replicated() const { return *replicated_; }
  OptimizerStep& optimizer_step() { return *optimizer_step_; }
  /// Null unless the sharding is automatic.
  AutoSharding* auto_sharding() { return auto_sharding_ ? &*auto_sharding_ : nullptr; }

  /// Enters an op in the call log, and carries it out.
  void execute(const Op& op);
  /// While it is set, this rank's passes need no call from its peers: it fetches its weights, and
  /// sets its gradients aside. With `holds` it also keeps the weights until then.
  void work_alone(std::optional<Solo> solo);
  std::optional<Solo> works_alone() const { return solo_; }
  /// Enters one that the caller carries out itself. A rank that follows gives it to its face.
  void log_scripted(std::string payload, std::string description);
  StepResult step(const ops::Step& step);
  void discard_gradients();
  at::Tensor sum(const at::Tensor& values, std::optional<Index> stats_module = {},
                 Phase phase = Phase::forward);
  at::Tensor read(const std::string& name);
  void write(const std::string& name, const at::Tensor& value);

 private:
  void log(const Op& op);
  std::string subject_of(const Op& op) const;
  /// Carries out an op, whether this rank's program or a peer's has asked for it.
  void apply(const Op& op);
  /// False if the op needs the peers even so.
  bool apply_alone(const Op& op);
  StepResult take_step(const ops::Step& step);
  at::Tensor all_reduce(const ops::AllReduce& op, at::Tensor values);
  /// Null if no buffer of this rank's stages has that name.
  const at::Tensor* buffer_named(const std::string& name) const;
  void broadcast_buffers(Rank source);

  EngineContext context_;
  const Optimizer optimizer_;
  UnevenJoin& everyone_;
  UnevenJoin& uneven_join_;
  std::uint64_t number_;
  ModuleScan scan_;
  Index checked_parameters_ = 0;
  Weights weights_;
  std::optional<ParameterIndex> parameter_index_;
  std::optional<ReplicatedParameters> replicated_;
  std::optional<Gradients> gradients_;
  std::optional<OptimizerStep> optimizer_step_;
  std::optional<AutoSharding> auto_sharding_;
  /// Those that this engine has made itself.
  std::int64_t updates_ = 0;
  std::string actor_name_;
  std::optional<Solo> solo_;
  std::unique_ptr<Face> face_ = std::make_unique<Face>();
};

}  // namespace stretto::detail::inline strategies
