#include "stretto/strategies/block_sequence.hpp"

#include <fmt/format.h>

#include "stretto/runtime/hash.hpp"
#include "stretto/strategies/plans/partition.hpp"
#include "stretto/strategies/random.hpp"
#include "stretto/tensors/staging.hpp"

namespace stretto::detail {

BlockSequence::BlockSequence(const Blueprint& blueprint, ShardedModel& model)
    : context_(model.context()) {
  model.survey().ties = blueprint.ties;
  const World& ranks = context_.mesh.pipeline;
  model.survey().sees_every_block = ranks.size() == 1;
  std::vector<double> costs;
  costs.reserve(blueprint.blocks.size());
  for (const BlockFactory& factory : blueprint.blocks) costs.push_back(factory.cost);
  std::uint64_t position = 0;
  for (const int size : split_into_stages(costs, context_.options.pipeline)) {
    const bool is_own = stages() % ranks.size() == ranks.rank();
    std::deque<Member>& stage = stages_.emplace_back();
    for (int count = 0; count < size; ++count, ++position) {
      if (is_own) build(blueprint, position, stage.emplace_back(), model);
    }
  }
}

void BlockSequence::build(const Blueprint& blueprint, std::uint64_t position, Member& member,
                          ShardedModel& model) {
  const BlockFactory& factory = blueprint.blocks[position];
  const std::uint64_t seed = context_.options.seed.value_or(0);
  const std::string unit_name =
      factory.name.empty() ? fmt::format("block {}", position) : factory.name;
  if (factory.make) {
    const RandomGuard random(at::kCPU, hash_of(seed, position));
    member.block = factory.make();
  }
  if (!member.block) throw UsageError(fmt::format("the factory of {:?} made no block", unit_name));
  register_module(std::to_string(position), member.block);

  ParameterTable& table = model.table();
  const Index first_new = table.parameters.size();
  const Index unit = table.add_unit(unit_name, hash_of(position), root_unit);
  model.survey().attached.emplace(&member.unit, unit);
  model.survey().add(table, *member.block, factory.name, unit, position);
  for (const Parameter& parameter : table.parameters | std::views::drop(first_new)) {
    if (!blueprint.initialise) break;
    // Its original is in another stage, which will send the value.
    if (parameter.names.front() != parameter.info.name) continue;
    const RandomGuard random(at::kCPU, hash_of(seed, parameter.info.name));
    blueprint.initialise(parameter.info.name, parameter.handles.front().detach());
  }
  model.adopt_new();
}

Tensors BlockSequence::forward(int stage, Tensors values) {
  const Precision precision = context_.options.precision;
  for (at::Tensor& value : values) {
    if (stage > 0 || !value.defined()) continue;
    const bool converts = value.is_floating_point() && precision != Precision::fp32;
    value = upload(value, context_.site.device());
    if (converts) value = value.to(type_of(precision));
  }
  for (Member& member : stages_[stage]) {
    auto body = [block = member.block](const Tensors& inputs) { return block->forward(inputs); };
    values = member.unit.call_as_unit(*member.block, body, values);
  }
  return values;
}

}  // namespace stretto::detail
