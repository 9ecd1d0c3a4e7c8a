#include "stretto/strategies/sharding/parameter_index.hpp"

#include <set>

#include <ATen/ops/tensor.h>
#include <fmt/ranges.h>

#include "stretto/tensors/gather_values.hpp"

namespace stretto::detail::inline strategies {
namespace {

std::vector<IndexEntry> own_entries(const EngineContext& context, const ModuleScan& scan) {
  const std::vector holders{context.mesh.pipeline.rank()};
  std::vector<IndexEntry> entries;
  for (const Parameter& parameter : context.table.parameters) {
    const FlatParameter& flat = context.table.flats[parameter.flat];
    entries.push_back({.info = parameter.info,
                       .type = flat.master_type,
                       .trainable = flat.trainable,
                       .shard_spec = parameter.shard_spec,
                       .block = parameter.block,
                       .names = parameter.names,
                       .holders = holders});
  }
  for (const auto& [name, buffer] : scan.buffers) {
    entries.push_back({.info = {name, buffer.sizes().vec()},
                       .type = buffer.scalar_type(),
                       .is_buffer = true,
                       .block = std::numeric_limits<std::uint64_t>::max(),
                       .names = {name},
                       .holders = holders});
  }
  return entries;
}

}  // namespace

ParameterIndex::ParameterIndex(const EngineContext& context, const ModuleScan& scan) {
  std::vector<IndexEntry> all;
  for (auto& of_rank : gather_values(context.mesh.pipeline, own_entries(context, scan))) {
    std::ranges::move(of_rank, std::back_inserter(all));
  }
  std::ranges::stable_sort(all, {}, &IndexEntry::block);
  for (IndexEntry& entry : all) add(std::move(entry));
  check(context, scan);
}

void ParameterIndex::add(IndexEntry entry) {
  const Index place = places_.try_emplace(entry.info.name, entries_.size()).first->second;
  for (const std::string& name : entry.names) places_.emplace(name, place);
  if (place == entries_.size()) {
    if (entry.names.front() == entry.info.name) return entries_.push_back(std::move(entry));
    throw UsageError(fmt::format("{:?} is tied to {:?}, which is no parameter before it",
                                 entry.names.front(), entry.info.name));
  }

  IndexEntry& first = entries_[place];
  for (const std::string& name : entry.names) {
    if (std::ranges::count(first.names, name) > 0 && !entry.is_buffer) {
      throw UsageError(
          fmt::format("two parameters are named {:?}: give their blocks different names", name));
    }
    first.names.push_back(name);
  }
  if (entry.is_buffer) return;
  if (std::tie(first.info.shape, first.type, first.trainable, first.shard_spec) !=
      std::tie(entry.info.shape, entry.type, entry.trainable, entry.shard_spec)) {
    throw UsageError(fmt::format(
        "{:?} of shape {} cannot be tied to {:?} of shape {}: give both the same shape, type, "
        "requires_grad and split",
        entry.names.front(), entry.info.shape, first.names.front(), first.info.shape));
  }
  first.holders.push_back(entry.holders.front());
}

void ParameterIndex::check(const EngineContext& context, const ModuleScan& scan) const {
  if (std::ranges::all_of(entries_, &IndexEntry::is_buffer)) {
    throw UsageError("the model has no parameter to train: are its modules registered?");
  }
  for (const auto& [alias, original] : scan.ties) {
    if (places_.contains(alias)) continue;
    throw UsageError(fmt::format("the blueprint ties {:?}, which no block has", alias));
  }
  std::set<Index> groups;
  for (const ParameterInfo& info : parameters()) groups.insert(group_of(info, context.options));
  for (Index group = 1; group <= context.options.groups.size(); ++group) {
    if (groups.contains(group)) continue;
    throw UsageError(
        fmt::format("parameter group {} matches no parameter that an earlier group has not taken; "
                    "names look like {:?}",
                    group - 1, entries_.front().info.name));
  }
  for (const auto& [rule, style] : scan.plan) {
    const at::Tensor is_matched = at::tensor(scan.matched.contains(rule) ? 1 : 0);
    context.mesh.pipeline.all_reduce(is_matched);
    if (is_matched.item<int>() > 0 || context.mesh.tensor.size() == 1) continue;
    throw UsageError(fmt::format("the plan's {:?} matches no module; names look like {:?}", rule,
                                 entries_.front().info.name));
  }
  if (context.mesh.tensor.size() > 1 && std::ranges::none_of(entries_, [](const IndexEntry& each) {
        return each.shard_spec.has_value();
      })) {
    throw UsageError(
        "tensor ranks have nothing to split: use stretto::Linear with a Split, or a plan");
  }
}

std::vector<ParameterInfo> ParameterIndex::parameters() const {
  std::vector<ParameterInfo> all;
  for (const IndexEntry& entry : entries_) {
    if (!entry.is_buffer) all.push_back(entry.info);
  }
  return all;
}

const IndexEntry& ParameterIndex::at(const std::string& name) const {
  if (const auto found = places_.find(name); found != places_.end()) return entries_[found->second];
  throw UsageError(fmt::format("the model has no parameter or buffer {:?}; names look like {:?}",
                               name, entries_.front().info.name));
}

}  // namespace stretto::detail::inline strategies
