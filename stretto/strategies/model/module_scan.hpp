// Reads a module tree into the parameter table: its units, each parameter once however many names
// it has, and the unit that each belongs to, which is the nearest that encloses all its names.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "stretto/strategies/model/parameter_table.hpp"
#include "stretto/strategies/unit.hpp"

namespace stretto::detail::inline strategies {

struct ModuleScan {
  /// Adds a module whose names begin with `name`, inside the unit `enclosing`. `block` is its
  /// position in a blueprint.
  void add(ParameterTable& table, torch::nn::Module& module, const std::string& name = "",
           Index enclosing = root_unit, std::uint64_t block = 0);
  /// The name at the end of a chain of ties.
  const std::string& original_of(const std::string& name) const;

  /// A blueprint's ties, which reach across calls of add(), and so belong to the root.
  std::map<std::string, std::string> ties;
  /// The rules of the options' plan, and those of them that have matched a module.
  std::map<std::string, std::string> plan;
  std::set<std::string> matched;
  /// False in a pipeline, where the original of a tie may be on another rank.
  bool sees_every_block = true;

  /// The modules that call the engine, each with its number among the units or the stats modules.
  std::map<Attached*, Index> attached;
  std::vector<std::pair<std::string, StatsAllReduce*>> stats_modules;
  std::vector<std::pair<std::string, at::Tensor>> buffers;
};

}  // namespace stretto::detail::inline strategies
