#include "stretto/strategies/sharding/replicated_parameters.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

namespace stretto::detail::inline strategies {

namespace {

// An all-reduce orders an element's sum by its place, which follows the sharding.
void sum_copies(const EngineContext& context, const World& ranks, const at::Tensor& values) {
  if (!context.options.reproducible || ranks.size() <= 2) return void(ranks.all_reduce(values));
  const at::Tensor all = ranks.all_gather(values);
  values.copy_(all[0]);
  for (int rank = 1; rank < ranks.size(); ++rank) values.add_(all[rank]);
}

}  // namespace

ReplicatedParameters::ReplicatedParameters(const EngineContext& context,
                                           const ParameterIndex& parameter_index)
    : context_(context) {
  for (const IndexEntry& entry : parameter_index.entries()) {
    const Index* index = context.table.find(entry.info.name);
    if (!index || entry.holders.size() == 1) continue;
    ties_.push_back({*index, context.table.parameters[*index].flat,
                     context.mesh.pipeline.subset(entry.holders)});
  }
}

void ReplicatedParameters::broadcast_tied(Weights& weights) const {
  if (ties_.empty()) return;
  weights.begin_change();
  for (const Tie& tie : ties_) {
    tie.holders.broadcast(weights.master(tie.flat), 0);
    weights.all_gather(tie.flat);
  }
  weights.end_change(Reach::stage);
}

bool ReplicatedParameters::is_first_copy(Index flat) const {
  const auto tie = std::ranges::find(ties_, flat, &Tie::flat);
  return (tie == ties_.end() || tie->holders.rank() == 0) &&
         (context_.table.flats[flat].is_split || context_.mesh.tensor.rank() == 0);
}

void ReplicatedParameters::combine_gradients(Gradients& gradients, std::vector<bool>& used) {
  for (const Tie& tie : ties_) {
    if (!context_.table.flats[tie.flat].trainable) continue;
    if (!gradients.sum(tie.flat).defined()) gradients.reduce(tie.flat);
    sum_copies(context_, tie.holders, gradients.sum(tie.flat));
    const at::Tensor users = at::tensor(used[tie.parameter] ? 1 : 0);
    tie.holders.all_reduce(users);
    used[tie.parameter] = users.item<int>() > 0;
  }
  if (context_.mesh.tensor.size() > 1) combine_unsplit(gradients);
  has_combined_ = true;
}

// With the sequence split, each rank has the gradient of its own positions. Otherwise each has all
// of it, and the mean only keeps kernels that are not deterministic from driving the copies apart.
void ReplicatedParameters::combine_unsplit(Gradients& gradients) {
  std::vector<Index> flats;
  std::vector<at::Tensor> sums;
  for (Index flat = 0; flat < context_.table.flats.size(); ++flat) {
    if (context_.table.flats[flat].is_split || !gradients.sum(flat).defined()) continue;
    flats.push_back(flat);
    sums.push_back(gradients.sum(flat));
  }
  if (sums.empty()) return;
  const World& ranks = context_.mesh.tensor;
  const bool is_mean = !context_.options.tensor.splits_sequence;
  const at::Tensor all = at::cat(sums);
  sum_copies(context_, ranks, all);
  if (is_mean) all.div_(ranks.size());
  std::int64_t offset = 0;
  for (Index index = 0; index < sums.size(); ++index) {
    const at::Tensor combined = all.narrow(0, offset, sums[index].numel());
    if (is_mean && !has_combined_) expect_agreement(flats[index], sums[index], combined);
    sums[index].copy_(combined);
    offset += combined.numel();
  }
}

// Only in the first step, because it makes the host wait for the device.
void ReplicatedParameters::expect_agreement(Index flat, const at::Tensor& own,
                                            const at::Tensor& mean) const {
  const at::Tensor gaps = (own - mean).abs();
  const double noise = 0.01 * mean.abs().max().item<double>();
  for (const Index index : context_.table.flats[flat].parameters) {
    const Parameter& parameter = context_.table.parameters[index];
    if (!(context_.table.piece(parameter).in_shard.of(gaps) > noise).any().item<bool>()) continue;
    throw UsageError(fmt::format(
        "tensor ranks got different gradients for {:?}, which is not split: give them all the same "
        "targets, and pass a parameter that meets split activations through Linear::shared",
        parameter.info.name));
  }
}

}  // namespace stretto::detail::inline strategies
