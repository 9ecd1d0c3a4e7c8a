// Every logical parameter of this rank's stages: its names, shape, group and place. Sharding,
// clipping and the optimizer all read this one table, and it is the same on every data rank.
//
// Parameters of one unit, type and trainability lie end to end in a flat parameter, or "flat". That
// is divided into equal ranges, one per shard. A parameter's piece on a rank is its overlap with
// that rank's range.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stretto/strategies/engine_options.hpp"
#include "stretto/strategies/mesh/data_groups.hpp"
#include "stretto/strategies/model/slice.hpp"
#include "stretto/strategies/shard_spec.hpp"

namespace stretto::detail::inline strategies {

using Index = std::size_t;

/// The unit of the parameters that lie in no other. Nothing says when the model is about to use
/// them, so they are whole on every rank at all times.
constexpr Index root_unit = 0;

/// One of the ranks that hold a stage, by its numbers among the data and the tensor ranks.
struct StagePlace {
  Rank data = 0;
  Rank tensor = 0;
};

struct Parameter {
  /// Its name and whole shape. A tied parameter has the name of its original, whichever stage has
  /// that.
  ParameterInfo info;
  /// All the names that this rank's modules have for it.
  std::vector<std::string> names;
  /// The position of the first block here that has it.
  std::uint64_t block = 0;
  /// Set if tensor ranks split it. `shape` is that of this rank's share.
  std::optional<ShardSpec> shard_spec;
  std::vector<std::int64_t> shape;
  /// Expert ranks divide its first dimension, in `shape` too.
  bool is_expert = false;
  /// Set if a blueprint ties it. It then has a flat to itself, which all stages that hold it shard
  /// alike.
  bool is_tied = false;
  /// The model's own tensors for it: several if a blueprint ties it.
  std::vector<at::Tensor> handles;
  Index unit = root_unit;
  /// Set for a BatchNorm's parameters, whose kernels need them in the type of the running
  /// statistics.
  bool keeps_type = false;
  /// 0 for the optimizer's own settings, or else one more than its place in the options' groups.
  Index group = 0;
  Index flat = 0;
  Range range;
  /// The rank whose handle has the initial value. Without one, it starts as zeros.
  std::optional<StagePlace> source = StagePlace{};
};

struct FlatParameter {
  Index unit = root_unit;
  bool trainable = false;
  /// Split parameters lie apart, so that the flats of the others are alike on all tensor ranks.
  bool is_split = false;
  /// The ranks that shard and replicate it.
  const DataGroups* groups = nullptr;
  /// For the flat of a tied parameter: the units of the blocks that use it.
  std::vector<Index> tied_units;
  at::ScalarType compute_type = at::kFloat;
  /// The type of the master weights, which are updated and saved, and of the gradient.
  at::ScalarType master_type = at::kFloat;
  std::vector<Index> parameters;
  /// Its number of elements, padding included.
  std::int64_t count = 0;
  Range shard;
  /// A unique name, for reports.
  std::string label;
};

struct UnitEntry {
  std::string name;
  /// Tells it from the model's other units, and is the same on every layout.
  std::uint64_t key = 0;
  std::vector<Index> flats;
  bool is_innermost = true;
  /// Its modules have a trainable parameter, which may belong to another unit.
  bool trains = false;
};

struct Piece {
  Range in_parameter;
  Range in_shard;
};

class ParameterTable {
 public:
  ParameterTable(const DataGroups& data_groups, TensorPlace place, const EngineOptions& options);

  Index add_unit(std::string name, std::uint64_t key, Index enclosing);
  /// Lays these out in new flats, after those that there are.
  void add_parameters(std::vector<Parameter> added);
  /// Adds another name for a parameter.
  void add_alias(const std::string& name, Index parameter, const at::Tensor& handle,
                 const std::optional<ShardSpec>& shard_spec);

  /// Null if there is none.
  const Index* find(const std::string& name) const;
  Piece piece(const Parameter& parameter) const {
    return piece(parameter, groups_of(parameter).shard);
  }
  /// That of any rank of the shard group.
  Piece piece(const Parameter& parameter, int shard) const;
  /// The size of each such rank's piece.
  std::vector<std::int64_t> piece_counts(const Parameter& parameter) const;
  /// Where this rank's piece lies in the whole parameter.
  Slice slice(const Parameter& parameter) const;
  const DataGroups& groups_of(const Parameter& parameter) const {
    return parameter.is_expert ? expert_groups : data_groups_;
  }

  const TensorPlace place;
  const DataGroups expert_groups;
  std::vector<Parameter> parameters;
  std::vector<FlatParameter> flats;
  std::vector<UnitEntry> units;

 private:
  void add_name(const std::string& name, Index parameter);
  Index choose_flat(const Parameter& parameter, Index first_open);

  const DataGroups& data_groups_;
  const EngineOptions& options_;
  std::map<std::string, Index> names_;
};

at::ScalarType type_of(Precision precision);
/// The parameter's group, numbered as in Parameter::group.
Index group_of(const ParameterInfo& info, const EngineOptions& options);

}  // namespace stretto::detail::inline strategies
