// The memory behind a model's parameters. The model's own tensors are views of one storage per
// flat, each with its own version counter. A flat is either resident, and whole at all times, or
// its storage points into a gather buffer while its unit is in use and throws when touched
// otherwise.
#pragma once

#include <future>
#include <vector>

#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

class Weights {
 public:
  explicit Weights(const EngineContext& context) : context_(context) {}
  ~Weights();

  /// Takes over the table's new parameters, each with the value that its source has.
  void adopt_new();
  /// Call it when the table is complete.
  void seal();
  std::vector<GatherPlan> gather_plans() const;

  /// Whether entering this unit takes all ranks.
  bool gathers(Index unit) const;
  /// Waits until a resident unit's last change has been spread.
  void await_all_gather(Index unit);
  /// Waits until nothing is being spread or gathered.
  void settle();
  /// Calls nest.
  void enter(Index unit, Phase phase);
  void leave(Index unit);

  /// This rank's range, in the master type, and where the optimizer works.
  const at::Tensor& master(Index flat) const { return flats_[flat].master; }
  /// Masters may be written only between these two, and each written flat is then published.
  void begin_change();
  void all_gather(Index flat);
  /// The same, in an update. It comes to the trainable flats in order, so a unit may be gathered
  /// again after its last.
  void all_gather_update(Index flat);
  void end_change();
  /// For a model whose units the program reaches only by calling them. From now on, a change to a
  /// resident unit is spread behind the forward of the units before it.
  void gather_lazily() { gathers_lazily_ = true; }
  /// Undoes that, for a program that is about to reach them otherwise.
  void gather_eagerly();
  /// The next change waits for a reader on another thread.
  void hold_until(std::shared_future<void> read) { readers_.push_back(std::move(read)); }

  /// Whole, and on the device.
  at::Tensor read(Index index) const;
  void write(Index index, const at::Tensor& value);

  /// Throws if the model has been changed in a way that training would silently miss.
  void check_handles() const;

 private:
  struct Memory {
    at::Storage storage;
    /// Defined if resident.
    at::Tensor whole;
    /// In the compute type. One tensor with `master` if types and places agree.
    at::Tensor shard;
    at::Tensor master;
    std::size_t gather_offset_bytes = 0;
  };

  void adopt(Index index);
  void await_all_gathers();
  void bind(const Parameter& parameter);
  at::Tensor own_share(const Parameter& parameter, const at::Tensor& whole,
                       StagePlace source) const;
  void overlay(const std::vector<Rank>& ranks, const at::Tensor& value,
               const std::string& label) const;
  void store(const Parameter& parameter, const at::Tensor& value);
  /// Takes the memory from a sharded unit's parameters, so that using them throws.
  void forbid_access(Index unit);

  const EngineContext& context_;
  std::vector<Memory> flats_;
  // By unit.
  std::vector<int> entries_;
  std::vector<std::size_t> gather_bytes_;
  std::vector<std::vector<Future<Buffer>>> all_gathers_;
  bool gathers_lazily_ = false;
  std::vector<std::shared_future<void>> readers_;
  /// The device may still be reading masters on the host.
  bool is_uploading_ = false;
};

}  // namespace stretto::detail::inline strategies
