// The memory behind a model's parameters. The model's own tensors, the "handles", are views of one
// storage per flat parameter, each with its own version counter. A flat is either resident, and so
// whole at all times, or sharded. A sharded flat's storage points into a gather buffer between
// unshard() and reshard(), and at other times throws when touched.
#pragma once

#include <vector>

#include "stretto/strategies/sharding/engine_context.hpp"
#include "stretto/strategies/sharding/shard_server.hpp"

namespace stretto::detail::inline strategies {

class Weights {
 public:
  explicit Weights(const EngineContext& context) : context_(context) {}
  ~Weights();

  /// Takes over the table's new parameters, each with the value that its source has.
  void shard_new_parameters();
  /// Call it when the table is complete.
  void finalize(const std::string& server_name);
  std::vector<GatherPlan> gather_plans() const;

  /// Whether the unit's parameters are sharded, so that calling it needs all ranks of the shard
  /// group.
  bool is_sharded(Index unit) const { return !sharded_flats(unit).empty(); }
  /// Waits for the all-gathers that follow the last change to a resident unit.
  void await_all_gather(Index unit);
  /// Waits until no all-gather is under way.
  void await_idle();
  /// Makes a sharded unit's parameters whole. Each call must be matched by a reshard(), and the
  /// last of those frees them.
  void unshard(Index unit, Phase phase);
  void reshard(Index unit);
  /// The same by pin(), with no call from the peers. With `keeps`, the unit stays pinned.
  void unshard_alone(Index unit);
  void reshard_alone(Index unit, bool keeps);

  const at::Storage& storage(Index flat) const { return flats_[flat].storage; }
  /// What the parameter's handles are, unless the program has replaced them.
  const at::Tensor& view_of(Index index) const { return views_[index]; }

  /// Lets a rank fetch weights alone. The master of parameter i has the key i.
  const ShardServer& server() const { return server_.value(); }
  /// This tensor rank's share of the master weights, flattened, with no call from the peers.
  at::Tensor fetch(Index index) const;
  /// Makes a sharded unit's parameters whole in memory of their own, with no call from the peers.
  /// That lasts until unpin() or the next change. False if there was nothing to do.
  bool pin(Index unit);
  void unpin(Index unit);
  void unpin_all();
  bool is_unsharded(Index unit) const { return unshard_counts_[unit] > 0; }

  /// This rank's range of the master weights, on the device where the optimizer works.
  const at::Tensor& master(Index flat) const { return flats_[flat].master; }
  /// Master weights may be written only between begin_change() and end_change(). Call all_gather()
  /// for each flat that was written: it copies the master to the compute type and, if the flat is
  /// resident, starts gathering it.
  void begin_change();
  void all_gather(Index flat);
  /// all_gather() for an optimizer's update. That takes the trainable flats in order, so a sharded
  /// unit can be prefetched as soon as its last flat is done.
  void all_gather_update(Index flat);
  /// Lets a user's strategy change the masters, before they are gathered.
  void show_to_strategy(std::int64_t step);
  void end_change(Reach reach = Reach::job);
  /// From now on end_change() does not wait for the all-gathers of resident units, and each unit
  /// waits when it is called. That is safe only if the program reads parameters in no other way.
  void gather_lazily() { gathers_lazily_ = true; }
  /// Undoes that, for a program that may read parameters at any time.
  void gather_eagerly();
  /// The next change waits for a reader on another thread.
  void hold_until(Future<> read) { readers_.push_back(std::move(read)); }

  /// Waits until nothing but the program uses the resident weights.
  void await_readers();

  /// Gathers one whole parameter from the master weights, on the device.
  at::Tensor read(Index index) const;
  /// Gathers any tensor that is cut as this tensor rank's share of that parameter is.
  at::Tensor gather(Index index, const at::Tensor& own) const;
  /// A write through a raw pointer leaves no trace but the values. This copies those that differ to
  /// the master weights, where they are a tensor of their own.
  void absorb_writes() const;
  void absorb_writes(Index flat) const;
  /// For a program that can make no such write.
  void stop_absorbing() { absorbs_ = false; }
  void write(Index index, const at::Tensor& value);
  /// Stores a share that every data rank has, flattened. If it has the compute type, the master
  /// keeps its precision where it rounds to the same.
  void merge(Index index, const at::Tensor& seen);

 private:
  struct Memory {
    at::Storage storage;
    /// Defined if resident.
    at::Tensor whole;
    /// This rank's range in the compute type. It is `master` itself if types and devices agree.
    at::Tensor shard;
    at::Tensor master;
    std::size_t gather_offset_bytes = 0;
    /// Defined if the flat is gathered in int8: `shard` as it travels, and where all those arrive.
    at::Tensor packed;
    std::size_t packed_offset_bytes = 0;
    /// Defined while its unit is pinned.
    at::Tensor pinned;
  };

  void shard_flat(Index index, at::Tensor& scratch);
  /// Call it once `shard` has changed.
  static void repack(const Memory& memory);
  void unpack_gathered(Index flat, const Buffer& unit) const;
  /// A unit's experts may be resident while the rest of it is sharded.
  const std::vector<Index>& sharded_flats(Index unit) const { return sharded_flats_[unit]; }
  void serve(const std::string& actor_name);
  void await_all_gathers();
  void bind(Index index);
  at::Tensor broadcast_share(const Parameter& parameter, const at::Tensor& whole, StagePlace source,
                             at::Tensor& scratch) const;
  void merge_bytes(const std::vector<Rank>& ranks, const at::Tensor& value,
                   const std::string& label) const;
  void store(const Parameter& parameter, const at::Tensor& value);
  /// Takes the memory from a sharded unit's parameters, so that using them throws.
  void forbid_access(Index unit);
  void attach_pinned(Index unit);

  const EngineContext& context_;
  std::vector<Memory> flats_;
  std::vector<at::Tensor> views_;
  // By unit. The first counts the calls of unshard() that have had no reshard() yet.
  std::vector<int> unshard_counts_;
  std::vector<std::size_t> gather_bytes_;
  std::vector<std::vector<Index>> sharded_flats_;
  std::vector<std::vector<Future<Buffer>>> all_gathers_;
  bool gathers_lazily_ = false;
  bool absorbs_ = true;
  std::vector<Future<>> readers_;
  /// The device may still be reading masters on the host.
  bool is_uploading_ = false;
  std::optional<ShardServer> server_;
};

}  // namespace stretto::detail::inline strategies
