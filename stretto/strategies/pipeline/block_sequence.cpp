#include "stretto/strategies/pipeline/block_sequence.hpp"

#include <fmt/format.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/strategies/activation_checkpointing/random.hpp"
#include "stretto/strategies/mesh/partition.hpp"
#include "stretto/tensors/staging.hpp"

namespace stretto::detail::inline strategies {

BlockSequence::BlockSequence(const Blueprint& blueprint, ShardedModel& model)
    : context_(model.context()), converts_inputs_(blueprint.converts_inputs) {
  model.scan().ties = blueprint.ties;
  const World& ranks = context_.mesh.pipeline;
  model.scan().sees_every_block = ranks.size() == 1;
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
  model.scan().attached.emplace(&member.unit, unit);
  model.scan().add(table, *member.block, factory.name, unit, position);
  initialise(blueprint, std::span(table.parameters).subspan(first_new));
  model.shard_new_parameters();
}

// With Initialisation::any_rank, each parameter is filled by the rank with the least to do so far.
void BlockSequence::initialise(const Blueprint& blueprint, std::span<Parameter> parameters) const {
  const auto& [data, pipeline, tensor] = context_.mesh;
  const bool is_shared = blueprint.initialisation == Initialisation::any_rank;
  std::vector<std::int64_t> elements(is_shared ? data.size() * tensor.size() : 1);
  for (Parameter& parameter : parameters) {
    // The original of a tie may be in another stage, which will send the value.
    if (blueprint.initialisation == Initialisation::none ||
        parameter.names.front() != parameter.info.name) {
      parameter.source.reset();
      continue;
    }
    const at::Tensor value = parameter.handles.front().detach();
    const auto place = static_cast<int>(std::ranges::min_element(elements) - elements.begin());
    elements[place] += value.numel();
    parameter.source = {.data = place / tensor.size(), .tensor = place % tensor.size()};
    if (!blueprint.initialise || place != (data.rank() * tensor.size()) + tensor.rank()) continue;
    const RandomGuard random(at::kCPU,
                             hash_of(context_.options.seed.value_or(0), parameter.info.name));
    blueprint.initialise(parameter.info.name, value);
  }
}

Tensors BlockSequence::forward(int stage, Tensors values, const std::optional<Tensors>& targets) {
  const Precision precision = context_.options.precision;
  for (at::Tensor& value : values) {
    if (stage > 0 || !value.defined()) continue;
    const bool converts =
        converts_inputs_ && value.is_floating_point() && precision != Precision::fp32;
    value = upload(value, context_.rank_context.device());
    if (converts) value = value.to(type_of(precision));
  }
  for (Member& member : stages_[stage]) {
    const bool is_last = &member == &stages_[stage].back();
    auto body = [block = member.block,
                 targets = is_last ? targets : std::nullopt](const Tensors& inputs) {
      return targets ? block->forward_with_targets(inputs, *targets) : block->forward(inputs);
    };
    values = member.unit.call_as_unit(*member.block, body, values);
  }
  return values;
}

}  // namespace stretto::detail::inline strategies
