#include "apps/plan/memory.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <boost/pfr/core.hpp>

#include "stretto/strategies/tensor_parallel/loss_chunks.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr double fp32_bytes = 4;
/// Measured on a rank with a tiny model. A GPU's context and NCCL's buffers are a guess.
constexpr double cpu_process_bytes = 200e6;
constexpr double gpu_process_bytes = 1e9;
/// Gaps between tensors. bench/plan_memory.py bears out the CPU's, and the GPU's is a guess.
constexpr double cpu_slack_share = 0.03;
constexpr double gpu_slack_share = 0.125;

double total_of(const MemoryParts& parts) {
  double total = 0;
  boost::pfr::for_each_field(parts, [&](double bytes) { total += bytes; });
  return total;
}

/// Bytes for one microbatch.
struct StageMemory {
  /// Kept from forward to backward.
  double kept = 0;
  /// Kept in addition, from backward to a deferred weight pass.
  double deferred = 0;
  /// Needed in addition, only while the stage computes.
  double transient = 0;
};

StageMemory loss_of(const PlanRequest& request, const CandidateLayout& candidate) {
  const std::int64_t tokens = candidate.micro_batch * request.seq_len;
  const std::int64_t width = request.model.width;
  const std::int64_t classes = ((request.model.vocabulary - 1) / candidate.layout.tensor.ranks) + 1;
  const double bytes = request.number_bytes();
  const auto chunk = static_cast<double>(
      classes * std::min(tokens, tokens_per_chunk(classes, request.cluster.has_gpus)));
  const auto weight = static_cast<double>(classes * width);
  // A chunk's logits and log-probabilities. In 16 bits, the logits in fp32 too, or else a product
  // on its way into the weight's gradient.
  const double converted = std::max(chunk * fp32_bytes, weight * (bytes + fp32_bytes));
  const double transient = (chunk * (bytes + fp32_bytes)) + (bytes < fp32_bytes ? converted : 0);
  if (!keeps_logit_gradient(tokens, width, static_cast<std::int64_t>(bytes))) {
    return {.kept = weight * fp32_bytes, .transient = transient};
  }
  return {.kept = static_cast<double>(tokens * classes) * bytes,
          .transient = transient - (chunk * bytes)};
}

/// What a block keeps for backward, and what it keeps if it is recomputed.
std::pair<double, double> kept_by(const BlockOutline& block, const PlanRequest& request,
                                  const CandidateLayout& candidate) {
  const auto length = static_cast<double>(request.seq_len);
  const double tokens = static_cast<double>(candidate.micro_batch) * length;
  const double whole = tokens / candidate.sequence_parts();
  const double split = tokens / candidate.layout.tensor.ranks;
  const double bytes = request.number_bytes();
  const double input = whole * static_cast<double>(request.model.width) * bytes;
  // A GPU's fused attention keeps no scores, even with dropout.
  const double pair_bytes = request.cluster.has_gpus ? 0 : length * fp32_bytes;
  auto [whole_numbers, split_numbers, pairs, repeated, unfused_whole, unfused_split] =
      block.activations;
  if (request.precision == Precision::fp32 && request.cluster.has_gpus) {
    split_numbers += repeated;
  } else if (request.precision == Precision::fp32) {
    whole_numbers -= unfused_whole;
    split_numbers -= unfused_split;
  }
  const bool has_loss = &block == &request.model.blocks.back();
  return {(whole * static_cast<double>(whole_numbers) * bytes) +
              (split * static_cast<double>(split_numbers) * bytes) +
              (split * static_cast<double>(pairs) * pair_bytes) +
              (has_loss ? loss_of(request, candidate).kept : 0),
          input};
}

StageMemory activations_of(const StagePart& stage, const PlanRequest& request,
                           const CandidateLayout& candidate) {
  const double bytes = request.number_bytes();
  const double input = kept_by(*stage.blocks.front().outline, request, candidate).second;
  double kept = 0;
  double full = 0;
  double peak = 0;
  for (const auto& [block, largest, in_unit] : stage.blocks) {
    const StageMemory loss =
        block == &request.model.blocks.back() ? loss_of(request, candidate) : StageMemory{};
    const double own = kept_by(*block, request, candidate).first;
    // A gradient of another type is converted as it is added.
    const double gradient = largest * (bytes < fp32_bytes ? bytes + fp32_bytes : fp32_bytes);
    peak = std::max(peak, kept + own + (loss.kept > 0 ? loss.transient : gradient));
    kept += candidate.recompute ? input : own;
    full += own;
  }
  // A stage also holds what it received and what it sent.
  const double edges = candidate.layout.pipeline.ranks > 1 ? 2 * input : 0;
  return {.kept = kept + edges, .deferred = full - kept, .transient = std::max(peak - kept, 0.)};
}

// A rank's stages are not all full at once, so its microbatches in flight are counted in the stages
// where they take the most memory.
double activations_of(const ModelPart& model_part, const PlanRequest& request,
                      const CandidateLayout& candidate, const ScheduleStats& stats) {
  std::vector<std::pair<double, int>> stages;
  double bytes = 0;
  double transient = 0;
  for (const StagePart& stage : model_part.stages) {
    const StageMemory memory = activations_of(stage, request, candidate);
    stages.emplace_back(memory.kept, stage.stage);
    bytes += memory.deferred * stats.deferred_by_stage[stage.stage];
    transient = std::max(transient, memory.transient);
  }
  std::ranges::sort(stages, std::greater());
  double left = stats.in_flight_by_rank[model_part.stages.front().stage];
  for (const auto& [kept, stage] : stages) {
    const double held = std::min(left, stats.in_flight_by_stage[stage]);
    bytes += held * kept;
    left -= held;
  }
  return bytes + transient;
}

MemoryParts state_of(const ModelPart& model_part, const PlanRequest& request,
                     const CandidateLayout& candidate) {
  const double all = model_part.parameters();
  const double shards = candidate.shards();
  const double weights =
      candidate.cuts_parameters() ? (model_part.in_units / shards) + model_part.tied : all;
  const int masters = request.precision == Precision::fp32 ? 0 : 1;
  return {.weights = weights * request.number_bytes(),
          .gradients = (candidate.cuts_gradients() ? all / shards : all) * request.gradient_bytes,
          .optimizer = all / shards * (masters + request.moments) * fp32_bytes};
}

/// For each element of a gathered unit. In int8 it is there twice: as it came, and unpacked.
double slot_bytes(const PlanRequest& request) {
  return request.number_bytes() + (request.wire == Wire::int8 ? request.gathered_bytes() : 0);
}

double buffers_of(const ModelPart& model_part, const PlanRequest& request,
                  const CandidateLayout& candidate) {
  const double two_units = std::min(model_part.units, 2.) * model_part.largest_unit;
  double bytes = 0;
  if (candidate.cuts_gradients()) {
    // Under tensor ranks a unit has two flat parameters open at once, and a third buffer is being
    // reduced.
    const double third = candidate.layout.tensor.ranks > 1 ? model_part.largest_unit : 0;
    bytes += (two_units + third + model_part.tied) * request.gradient_bytes;
  }
  if (candidate.cuts_parameters()) bytes += two_units * slot_bytes(request);
  if (request.wire == Wire::fp32 || candidate.layout.data_ranks() == 1) return bytes;
  // A narrow wire packs what it sends and receives, and keeps the sums apart.
  const double shard = model_part.parameters() / candidate.shards();
  bytes += 2 * two_units * request.reduced_bytes();
  if (!candidate.cuts_gradients()) bytes += shard * request.gradient_bytes;
  if (candidate.cuts_parameters()) bytes += shard * (slot_bytes(request) - request.number_bytes());
  return bytes;
}

Memory fixed_memory_of(const ModelPart& model_part, const PlanRequest& request,
                       const CandidateLayout& candidate, const ScheduleStats& stats) {
  MemoryParts parts = state_of(model_part, request, candidate);
  double offloaded = 0;
  if (request.offloads) {
    // Masters, moments and summed gradients.
    offloaded = model_part.parameters() / candidate.shards() * (2 + request.moments) * fp32_bytes;
    if (candidate.cuts_gradients()) parts.gradients = 0;
    parts.optimizer = request.cluster.has_gpus ? 0 : std::exchange(offloaded, 0);
  }
  double building = 0;
  double saving = 0;
  if (request.has_shapes()) {
    parts.buffers = buffers_of(model_part, request, candidate);
    parts.activations = activations_of(model_part, request, candidate, stats);
    // In a step of one pass, shards of the gradient take the room that activations leave.
    if (candidate.cuts_gradients() && candidate.rounds(request.global_batch) == 1) {
      parts.reused = -std::min(parts.gradients, parts.activations);
    }
    parts.process = request.cluster.has_gpus ? gpu_process_bytes : cpu_process_bytes;
    parts.slack = (request.cluster.has_gpus ? gpu_slack_share : cpu_slack_share) * total_of(parts);
    // Each parameter is copied on its way in and out: whole, and again as a tensor rank's share.
    const int tensor = candidate.layout.tensor.ranks;
    saving = model_part.largest_whole * (tensor > 1 ? 1 + (1. / tensor) : 1) * fp32_bytes;
    building = parts.process + parts.weights + saving +
               (request.cluster.has_gpus ? 0 : model_part.largest_built * fp32_bytes);
  }
  const double step = total_of(parts);
  const double training = std::max(step, building);
  // A rank holds two snapshots of its own share and, with several hosts, two of another rank's.
  const int copies = request.cluster.ranks > request.cluster.ranks_per_host ? 4 : 2;
  const double saved = model_part.parameters() * (1 + request.moments) * fp32_bytes;
  return {parts, training, std::max(training, step - parts.activations - parts.reused + saving),
          copies * saved / candidate.layout.data_ranks(), offloaded};
}

Memory leanest_memory_of(const ModelPart& model_part, const PlanRequest& request,
                         CandidateLayout candidate, const ScheduleStats& stats) {
  candidate.recompute = true;
  return fixed_memory_of(model_part, request, candidate, stats);
}

Memory memory_of(const ModelPart& model_part, const PlanRequest& request,
                 const CandidateLayout& candidate, const ScheduleStats& stats) {
  if (candidate.sharding != Sharding::automatic) {
    return fixed_memory_of(model_part, request, candidate, stats);
  }
  const auto [units, choices] = auto_choice_of(model_part, request, candidate, stats);
  const ExtraBytes extra = extra_bytes(units, choices);
  Memory memory = leanest_memory_of(model_part, request, candidate, stats);
  memory.parts.weights += extra.weights;
  memory.parts.gradients += extra.gradients;
  memory.parts.activations += extra.activations;
  memory.parts.buffers += request.has_shapes() ? extra.buffers : 0;
  memory.training_bytes = std::max(memory.training_bytes, total_of(memory.parts));
  memory.peak_bytes = std::max(memory.peak_bytes, memory.training_bytes);
  return memory;
}

}  // namespace

AutoChoice auto_choice_of(const ModelPart& model_part, const PlanRequest& request,
                          const CandidateLayout& candidate, const ScheduleStats& stats) {
  const auto rounds = static_cast<double>(candidate.rounds(request.global_batch));
  const double is_cut = candidate.shards() > 1 ? 1 : 0;
  const double to_peers = 1 - (1. / candidate.shards());
  const auto costs_of = [&](double gathered, double reduced) {
    return UnitCosts{.weight_bytes = is_cut * gathered * slot_bytes(request),
                     .gradient_bytes = is_cut * reduced * request.gradient_bytes,
                     .gathered_bytes = to_peers * gathered * request.gathered_bytes(),
                     .reduced_bytes = to_peers * reduced * request.reduced_bytes(),
                     .calls = rounds,
                     .passes = rounds};
  };
  const double tokens = rounds * static_cast<double>(candidate.micro_batch * request.seq_len);
  Workload units{costs_of(0, model_part.tied)};
  for (const StagePart& stage : model_part.stages) {
    for (const BlockPart& block : stage.blocks) {
      UnitCosts& unit = units.emplace_back(costs_of(block.in_unit, block.in_unit));
      unit.shared_weight_bytes = unit.weight_bytes;
      if (request.wire == Wire::fp32) unit.shared_gradient_bytes = unit.gradient_bytes;
      unit.forward_seconds = 2 * block.outline->cost(request.seq_len) * tokens /
                             candidate.layout.tensor.ranks / request.cluster.speeds.flops;
      if (candidate.recompute || !request.has_shapes()) continue;
      const auto [all, input] = kept_by(*block.outline, request, candidate);
      unit.activation_bytes = std::max(all - input, 0.) * stats.in_flight_by_stage[stage.stage];
    }
  }
  const Hardware& cluster = request.cluster;
  const bool is_on_one_host =
      cluster.ranks_per_host % (candidate.layout.tensor.ranks * candidate.shards()) == 0;
  const double base = leanest_memory_of(model_part, request, candidate, stats).training_bytes;
  return {units, choose_residencies(
                     units, room_within(cluster.memory_bytes.value_or(INFINITY), base),
                     is_on_one_host ? cluster.speeds.host_bytes : cluster.speeds.network_bytes)};
}

Memory memory_of(const PlanRequest& request, const CandidateLayout& candidate,
                 const std::vector<ModelPart>& model_parts, const ScheduleStats& stats) {
  Memory most;
  double training = 0;
  for (const ModelPart& model_part : model_parts) {
    const Memory memory = memory_of(model_part, request, candidate, stats);
    training = std::max(training, memory.training_bytes);
    if (memory.peak_bytes > most.peak_bytes) most = memory;
  }
  most.training_bytes = training;
  return most;
}

}  // namespace stretto::detail::inline apps
