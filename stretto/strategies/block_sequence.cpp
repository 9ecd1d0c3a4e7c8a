#include "stretto/strategies/block_sequence.hpp"

#include <fmt/format.h>

#include "stretto/runtime/hash.hpp"
#include "stretto/strategies/random.hpp"

namespace stretto::detail {

BlockSequence::BlockSequence(const Blueprint& blueprint, ShardedModel& model)
    : context_(model.context()) {
  model.survey().ties = blueprint.ties;
  for (const BlockFactory& factory : blueprint.blocks) build(blueprint, factory, model);
  for (const auto& [alias, original] : blueprint.ties) {
    if (!model.table().find(alias)) {
      throw UsageError(fmt::format("the blueprint ties {:?}, which no block has", alias));
    }
  }
}

void BlockSequence::build(const Blueprint& blueprint, const BlockFactory& factory,
                          ShardedModel& model) {
  const std::uint64_t seed = context_.options.seed.value_or(0);
  const std::uint64_t position = stages_.size();
  const std::string unit_name =
      factory.name.empty() ? fmt::format("block {}", position) : factory.name;
  Stage& stage = stages_.emplace_back();
  if (factory.make) {
    const RandomGuard random(at::kCPU, hash_of(seed, position));
    stage.block = factory.make();
  }
  if (!stage.block) throw UsageError(fmt::format("the factory of {:?} made no block", unit_name));
  register_module(std::to_string(position), stage.block);

  ParameterTable& table = model.table();
  const Index first_new = table.parameters.size();
  const Index unit = table.add_unit(unit_name, root_unit);
  model.survey().attached.emplace(&stage.unit, unit);
  model.survey().add(table, *stage.block, factory.name, unit);
  for (const Parameter& parameter : table.parameters | std::views::drop(first_new)) {
    if (!blueprint.initialise) break;
    const RandomGuard random(at::kCPU, hash_of(seed, parameter.info.name));
    blueprint.initialise(parameter.info.name, parameter.handles.front().detach());
  }
  model.adopt_new();
}

Tensors BlockSequence::forward(Tensors values) {
  const Precision precision = context_.options.precision;
  for (at::Tensor& value : values) {
    if (!value.defined()) continue;
    const bool converts = value.is_floating_point() && precision != Precision::fp32;
    value = value.to(context_.site.device(), converts ? type_of(precision) : value.scalar_type(),
                     /*non_blocking=*/true);
  }
  for (Stage& stage : stages_) {
    auto body = [block = stage.block](const Tensors& inputs) { return block->forward(inputs); };
    values = stage.unit.call_as_unit(*stage.block, body, values);
  }
  return values;
}

}  // namespace stretto::detail
