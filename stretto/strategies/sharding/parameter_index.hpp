// The whole model's parameters and buffers by name, and the pipeline ranks that hold each. A rank's
// parameter table has only its own stages; the parameter index is the same on every rank.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "stretto/strategies/model/module_scan.hpp"
#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

struct IndexEntry {
  ParameterInfo info;
  /// The type of its master weights.
  at::ScalarType type = at::kFloat;
  bool is_buffer = false;
  bool trainable = false;
  std::optional<ShardSpec> shard_spec;
  /// The first block that has it.
  std::uint64_t block = 0;
  /// All the names that modules have for it.
  std::vector<std::string> names;
  /// The pipeline ranks that hold it: several if it is tied across stages. The first is the one
  /// that reads and saves it.
  std::vector<Rank> holders;
};

class ParameterIndex {
 public:
  /// Every pipeline rank calls it, once its table is complete.
  ParameterIndex(const EngineContext& context, const ModuleScan& scan);

  /// In the model's order.
  const std::vector<IndexEntry>& entries() const { return entries_; }
  std::vector<ParameterInfo> parameters() const;
  /// Throws UsageError if there is none.
  const IndexEntry& at(const std::string& name) const;

 private:
  void add(IndexEntry entry);
  void check(const EngineContext& context, const ModuleScan& scan) const;

  std::vector<IndexEntry> entries_;
  std::map<std::string, Index> places_;
};

}  // namespace stretto::detail::inline strategies
