#include "stretto/strategies/model/module_scan.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include <fmt/format.h>
#include <fnmatch.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {
namespace {

std::string join(const std::string& prefix, const std::string& name) {
  return prefix.empty() || name.empty() ? prefix + name : prefix + "." + name;
}

bool matches(std::string rule, std::string name) {
  for (std::string* each : {&rule, &name}) std::ranges::replace(*each, '.', '/');
  while (fnmatch(rule.c_str(), name.c_str(), FNM_PATHNAME) != 0) {
    const std::size_t slash = name.find('/');
    if (slash == name.npos) return false;
    name.erase(0, slash + 1);
  }
  return true;
}

struct FoundParameter {
  Parameter parameter;
  std::vector<std::pair<std::string, std::optional<ShardSpec>>> other_names;
  /// The units that enclose it under all its names, outermost first.
  std::vector<Index> units;
};

class ModuleVisitor {
 public:
  ModuleVisitor(ModuleScan& scan, ParameterTable& table, Index enclosing, std::uint64_t block)
      : scan_(scan), table_(table), block_(block), units_{enclosing} {}

  void visit(torch::nn::Module& module, const std::string& name) {
    const bool is_unit = enter(module, name);
    const auto buffers = module.named_buffers(/*recurse=*/false);
    for (const auto& buffer : buffers) {
      if (buffer->defined()) scan_.buffers.emplace_back(join(name, buffer.key()), *buffer);
    }
    const at::Tensor* statistics = buffers.find("running_mean");
    auto* layer = dynamic_cast<SplitLayer*>(&module);
    if (layer) scan_.attached.emplace(layer, 0);
    if (table_.place.size > 1) apply_plan(name, layer);
    for (const auto& parameter : module.named_parameters(/*recurse=*/false)) {
      const std::string full = join(name, parameter.key());
      add_parameter({.info = {full, parameter->sizes().vec()},
                     .names = {full},
                     .block = block_,
                     .shard_spec = layer && table_.place.size > 1
                                       ? layer->shard_spec_of(parameter.key())
                                       : std::nullopt,
                     .is_expert = layer && layer->holds_experts(),
                     .handles = {*parameter},
                     .keeps_type = statistics && statistics->defined()});
      if (!parameter->requires_grad() && !scan_.ties.contains(full)) continue;
      for (const Index unit : units_) table_.units[unit].trains = true;
    }
    for (const auto& child : module.named_children()) visit(**child, join(name, child.key()));
    if (is_unit) units_.pop_back();
  }

  std::vector<FoundParameter> parameters;

 private:
  void apply_plan(const std::string& name, SplitLayer* layer) {
    for (const auto& [rule, style] : scan_.plan) {
      if (!matches(rule, name)) continue;
      scan_.matched.insert(rule);
      if (layer && layer->take_style(style)) continue;
      throw UsageError(fmt::format(
          "{:?} cannot be split as {:?}: a plan takes a stretto::Linear with colwise, "
          "packed_colwise, colwise_gather_output, rowwise or rowwise_split_input, and a "
          "stretto::Embedding with embedding_rowwise",
          name, style));
    }
  }

  bool enter(torch::nn::Module& module, const std::string& name) {
    auto* stats_module = dynamic_cast<StatsAllReduce*>(&module);
    if (stats_module && scan_.attached.emplace(stats_module, scan_.stats_modules.size()).second) {
      scan_.stats_modules.emplace_back(name, stats_module);
    }
    auto* unit = dynamic_cast<UnitBase*>(&module);
    if (!unit) return false;
    const auto [known, is_new] = scan_.attached.try_emplace(unit);
    if (is_new) {
      known->second = table_.add_unit(name.empty() ? module.name() : name,
                                      hash_of(block_, ++units_found_), units_.back());
    }
    units_.push_back(known->second);
    return true;
  }

  void add_parameter(Parameter parameter) {
    const auto [known, is_new] =
        places_.emplace(identity_of(parameter.handles.front()), parameters.size());
    if (is_new) return parameters.push_back({.parameter = std::move(parameter), .units = units_});
    FoundParameter& first = parameters[known->second];
    first.other_names.emplace_back(parameter.info.name, parameter.shard_spec);
    std::erase_if(first.units, [&](Index unit) { return std::ranges::count(units_, unit) == 0; });
  }

  ModuleScan& scan_;
  ParameterTable& table_;
  const std::uint64_t block_;
  std::uint64_t units_found_ = 0;
  std::vector<Index> units_;
  std::unordered_map<const void*, std::size_t> places_;
};

}  // namespace

const std::string& ModuleScan::original_of(const std::string& name) const {
  const std::string* original = &name;
  for (std::size_t links = 0; ties.contains(*original); ++links) {
    if (links == ties.size()) throw UsageError(fmt::format("{:?} is tied to itself", *original));
    original = &ties.at(*original);
  }
  return *original;
}

void ModuleScan::add(ParameterTable& table, torch::nn::Module& module, const std::string& name,
                     Index enclosing, std::uint64_t block) {
  ModuleVisitor visitor(*this, table, enclosing, block);
  visitor.visit(module, name);

  std::vector<Parameter> added;
  std::vector<const Parameter*> aliases;
  for (const FoundParameter& found : visitor.parameters) {
    Parameter parameter = found.parameter;
    const std::string& own = found.parameter.info.name;
    const std::string& original = original_of(own);
    auto is_original = [&](const Parameter& other) { return other.info.name == original; };
    if (original != own && (table.find(original) || std::ranges::any_of(added, is_original))) {
      aliases.push_back(&found.parameter);
      continue;
    }
    if (original != own && sees_every_block) {
      throw UsageError(
          fmt::format("{:?} is tied to {:?}, which is no parameter before it", own, original));
    }
    parameter.info.name = original;
    parameter.is_tied = std::ranges::count(ties | std::views::values, original) > 0;
    parameter.unit = parameter.is_tied ? root_unit : found.units.back();
    added.push_back(std::move(parameter));
  }
  table.add_parameters(std::move(added));

  for (const Parameter* alias : aliases) {
    const std::string& own = alias->info.name;
    table.add_alias(own, *table.find(original_of(own)), alias->handles.front(), alias->shard_spec);
  }
  for (const FoundParameter& found : visitor.parameters) {
    const Index index = *table.find(found.parameter.info.name);
    for (const auto& [other, shard_spec] : found.other_names) {
      table.add_alias(other, index, found.parameter.handles.front(), shard_spec);
    }
    const Parameter& parameter = table.parameters[index];
    if (parameter.is_tied) table.flats[parameter.flat].tied_units.push_back(enclosing);
  }
}

}  // namespace stretto::detail::inline strategies
