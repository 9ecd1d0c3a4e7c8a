#include "apps/plan/search.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include <fmt/format.h>

#include "apps/settings/settings.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/strategies/mesh/partition.hpp"

namespace stretto::detail::inline apps {
namespace {

/// Longer pipelines are planned only when asked for.
constexpr int most_tried_pipeline_ranks = 32;
/// Balancing stages takes time that is quadratic in the number of blocks.
constexpr std::size_t most_blocks = 1024;

template <class T>
std::vector<T> either(const std::optional<T>& chosen, std::vector<T> open) {
  return chosen ? std::vector<T>{*chosen} : std::move(open);
}

std::vector<int> divisors_of(int number) {
  std::set<int> found;
  for (int small = 1; small <= number / small; ++small) {
    if (number % small == 0) found.insert({small, number / small});
  }
  return {found.begin(), found.end()};
}

bool is_better(const Estimate& one, const Estimate& other) {
  const auto rank = [](const Estimate& each) {
    const double memory = each.memory.peak_bytes;
    return std::tuple(each.fits ? 0 : memory, each.traffic.step_seconds,
                      static_cast<float>(each.bubble),
                      static_cast<float>(each.traffic.sent.total()), memory);
  };
  return rank(one) < rank(other);
}

/// The choices that are made, and `train`'s defaults for the others.
RunLayout chosen_layout(const PlanRequest& request) {
  const Choices& choices = request.choices;
  return {.ranks = request.cluster.ranks,
          .pipeline = {.ranks = choices.pipeline.value_or(1),
                       .schedule = choices.schedule.value_or(PipelineOptions().schedule),
                       .chunks = choices.chunks,
                       .blocks_per_stage = choices.blocks_per_stage},
          .tensor = {choices.tensor.value_or(1), choices.splits_sequence.value_or(false)},
          .shard_group = choices.shard_group.value_or(0)};
}

// GPipe is never better than 1F1B.
std::vector<PipelineOptions> pipelines_for(const PlanRequest& request) {
  using enum PipelineSchedule;
  std::vector<int> sizes = divisors_of(request.cluster.ranks);
  std::erase_if(sizes, [](int size) { return size > most_tried_pipeline_ranks; });
  std::vector<PipelineOptions> pipelines;
  PipelineOptions pipeline = chosen_layout(request).pipeline;
  for (const int ranks : either(request.choices.pipeline, sizes)) {
    for (const auto schedule :
         either(request.choices.schedule, {one_f_one_b, interleaved, zero_bubble})) {
      pipeline.ranks = ranks;
      pipeline.schedule = schedule;
      if (count_stages(pipeline) <= most_planned_stages) pipelines.push_back(pipeline);
      if (ranks == 1) break;
    }
  }
  return pipelines;
}

/// A data rank's share of the batch in 1, 2, 4 or more microbatches.
std::vector<std::int64_t> micro_batches_for(const PlanRequest& request, int data_ranks) {
  std::vector<std::int64_t> sizes{((request.global_batch - 1) / data_ranks) + 1};
  while (sizes.back() > 1) sizes.push_back((sizes.back() + 1) / 2);
  return either(request.choices.micro_batch, sizes);
}

/// The shard groups to try: all data ranks, and those of about 1, 4, 16 or more hosts.
std::vector<int> shard_groups_for(const PlanRequest& request, const RunLayout& layout) {
  std::vector<int> groups{0};
  int least = std::max(request.cluster.ranks_per_host / layout.tensor.ranks, 2);
  for (const int group : divisors_of(layout.data_ranks())) {
    if (group < least || group == layout.data_ranks()) continue;
    groups.push_back(group);
    least = 4 * group;
  }
  return either(request.choices.shard_group, groups);
}

/// Every way of taking a batch through one mesh, before any sharding.
std::vector<CandidateLayout> batchings_of(const PlanRequest& request, RunLayout layout) {
  std::vector<CandidateLayout> candidates;
  for (const bool splits : either(request.choices.splits_sequence, {false, true})) {
    layout.tensor.splits_sequence = splits && layout.tensor.ranks > 1;
    if (fault_of(layout, request.model, request.seq_len)) continue;
    for (const bool recompute : either(request.choices.recompute, {false, true})) {
      for (const std::int64_t size : micro_batches_for(request, layout.data_ranks())) {
        candidates.push_back({.layout = layout, .recompute = recompute, .micro_batch = size});
      }
    }
    if (layout.tensor.ranks == 1) break;
  }
  return candidates;
}

/// The best of one mesh and schedule in each sharding mode.
std::vector<Estimate> plan_mesh(const PlanRequest& request, const RunLayout& layout,
                                ScheduleSimulator& simulator) {
  using enum Sharding;
  const std::vector<ModelPart> model_parts =
      model_parts_of(request.model, request.seq_len, simulator.blocks_per_stage(),
                     layout.pipeline.ranks, layout.tensor.ranks);
  // With one data rank, the modes are all the same.
  const std::vector modes =
      either(request.choices.sharding,
             layout.data_ranks() > 1 ? std::vector{ddp, zero1, zero2, fsdp} : std::vector{ddp});
  const std::vector<int> groups = shard_groups_for(request, layout);
  std::vector<Estimate> best;
  for (CandidateLayout& candidate : batchings_of(request, layout)) {
    const ScheduleStats stats =
        simulator.of(candidate.rounds(request.global_batch), candidate.recompute);
    for (std::size_t mode = 0; mode < modes.size(); ++mode) {
      candidate.sharding = modes[mode];
      for (const int group : groups) {
        candidate.layout.shard_group = group;
        const Memory memory = memory_of(request, candidate, model_parts, stats);
        const Estimate estimate{
            candidate, memory, traffic_of(request, candidate, model_parts, stats), stats.bubble,
            memory.peak_bytes <= request.cluster.memory_bytes.value_or(memory.peak_bytes)};
        if (mode == best.size()) best.push_back(estimate);
        if (is_better(estimate, best[mode])) best[mode] = estimate;
        if (candidate.sharding == ddp) break;
      }
    }
  }
  return best;
}

}  // namespace

std::vector<Estimate> plan(const PlanRequest& request) {
  const ModelOutline& model = request.model;
  if (model.blocks.size() > most_blocks) {
    throw UsageError(fmt::format("the model has {} blocks, and a plan takes at most {}",
                                 model.blocks.size(), most_blocks));
  }
  if (count_stages(chosen_layout(request).pipeline) > most_planned_stages) {
    throw UsageError(fmt::format("a plan takes at most {} pipeline stages", most_planned_stages));
  }
  const std::vector<int> tensors =
      either(request.choices.tensor, divisors_of(request.cluster.ranks));
  std::vector<Estimate> estimates;
  RunLayout layout = chosen_layout(request);
  for (const PipelineOptions& pipeline : pipelines_for(request)) {
    layout.pipeline = pipeline;
    std::optional<ScheduleSimulator> simulator;
    for (const int tensor : tensors) {
      layout.tensor.ranks = tensor;
      if (fault_of(layout, model, request.seq_len)) continue;
      if (!simulator) simulator.emplace(request, pipeline);
      std::ranges::move(plan_mesh(request, layout, *simulator), std::back_inserter(estimates));
    }
  }
  // The user's own layout was among those tried, so with no estimate it is invalid, and this throws
  // the reason.
  if (estimates.empty()) check_layout(chosen_layout(request), model, request.seq_len);
  std::ranges::stable_sort(estimates, is_better);
  return estimates;
}

std::optional<Memory> memory_of(const PlanRequest& request, const CandidateLayout& candidate) {
  const RunLayout& layout = candidate.layout;
  if (request.model.blocks.size() > most_blocks ||
      count_stages(layout.pipeline) > most_planned_stages) {
    return std::nullopt;
  }
  ScheduleSimulator simulator(request, layout.pipeline);
  return memory_of(request, candidate,
                   model_parts_of(request.model, request.seq_len, simulator.blocks_per_stage(),
                                  layout.pipeline.ranks, layout.tensor.ranks),
                   simulator.of(candidate.rounds(request.global_batch), candidate.recompute));
}

std::string flags_of(const CandidateLayout& candidate, const PlanRequest& request) {
  std::string flags = flags_of(candidate.layout);
  flags += fmt::format(" --sharding {}", word_for(candidate.sharding));
  if (candidate.sharding == Sharding::automatic && request.cluster.memory_bytes) {
    flags +=
        fmt::format(" --memory {:.0f}MiB", std::floor(*request.cluster.memory_bytes / (1 << 20)));
  }
  if (request.wire != Wire::fp32) flags += fmt::format(" --wire {}", word_for(request.wire));
  if (request.has_shapes()) flags += fmt::format(" --micro-batch {}", candidate.micro_batch);
  if (candidate.recompute) flags += " --recompute";
  if (request.offloads) flags += " --offload";
  if (request.tf32) flags += " --tf32";
  if (request.cluster.has_gpus || request.precision != Precision::fp32) {
    flags += fmt::format(" --precision {}", word_for(request.precision));
  }
  return flags;
}

}  // namespace stretto::detail::inline apps
