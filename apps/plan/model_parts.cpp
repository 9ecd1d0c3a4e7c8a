#include "apps/plan/model_parts.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <string>

namespace stretto::detail::inline apps {
namespace {

/// By the original's name, so that a rank with several uses of a weight counts it once.
using TiedSizes = std::map<std::string, double>;

BlockPart add_parameters(ModelPart& model_part, TiedSizes& tied, const BlockOutline& block,
                         const ModelOutline& model, int tensor_ranks) {
  BlockPart added{.outline = &block};
  double unit = 0;
  double built = 0;
  for (const ParameterOutline& parameter : block.parameters) {
    const auto whole = static_cast<double>(parameter.elements());
    const double own = parameter.is_split ? whole / tensor_ranks : whole;
    if (const auto tie = model.ties.find(parameter.name); tie != model.ties.end()) {
      tied[tie->second] = own;
    } else if (std::ranges::count(model.ties | std::views::values, parameter.name) > 0) {
      tied[parameter.name] = own;
    } else {
      unit += own;
    }
    built += whole;
    added.largest = std::max(added.largest, own);
    model_part.largest_whole = std::max(model_part.largest_whole, whole);
  }
  added.in_unit = unit;
  model_part.in_units += unit;
  model_part.units += unit > 0 ? 1 : 0;
  model_part.largest_unit = std::max(model_part.largest_unit, unit);
  model_part.largest_built = std::max(model_part.largest_built, built);
  return added;
}

}  // namespace

std::vector<ModelPart> model_parts_of(const ModelOutline& model, std::int64_t seq_len,
                                      const std::vector<int>& blocks_per_stage, int pipeline_ranks,
                                      int tensor_ranks) {
  std::vector<ModelPart> model_parts(pipeline_ranks);
  std::vector<TiedSizes> tied(pipeline_ranks);
  auto block = model.blocks.begin();
  for (int stage = 0; stage < std::ssize(blocks_per_stage); ++stage) {
    const int rank = stage % pipeline_ranks;
    ModelPart& model_part = model_parts[rank];
    model_part.stages.push_back({.stage = stage});
    for (int count = 0; count < blocks_per_stage[stage]; ++count, ++block) {
      model_part.stages.back().blocks.push_back(
          add_parameters(model_part, tied[rank], *block, model, tensor_ranks));
      model_part.cost += block->cost(seq_len);
      model_part.tensor_all_reduces += block->tensor_all_reduces;
    }
  }
  for (int rank = 0; rank < pipeline_ranks; ++rank) {
    for (const double size : tied[rank] | std::views::values) model_parts[rank].tied += size;
  }
  return model_parts;
}

ModelOutline outline_of_count(std::int64_t parameters, int blocks) {
  ModelOutline outline;
  for (int block = 0; block < blocks; ++block) {
    const std::int64_t share = (parameters + block) / blocks;
    outline.blocks.push_back({.parameters = {{"", {share}, true}}, .multiply_adds_per_token = 1});
  }
  return outline;
}

}  // namespace stretto::detail::inline apps
