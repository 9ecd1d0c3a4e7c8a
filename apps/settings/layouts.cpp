#include "apps/settings/layouts.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "apps/settings/settings.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/strategies/mesh/partition.hpp"

namespace stretto::detail::inline apps {
namespace {

using Fault = std::optional<std::string>;

constexpr std::size_t most_suggestions = 3;

bool is_interleaved(const PipelineOptions& pipeline) {
  return pipeline.ranks > 1 && pipeline.schedule == PipelineSchedule::interleaved;
}

Fault tensor_fault(const TensorParallelOptions& tensor, const ModelOutline& model,
                   std::int64_t seq_len) {
  for (const auto& [what, count, must_be_equal] : model.tensor_shares) {
    if (must_be_equal ? count % tensor.ranks == 0 : count >= tensor.ranks) continue;
    return fmt::format("--tensor {} {} the model's {} {}", tensor.ranks,
                       must_be_equal ? "does not divide" : "is more than", count, what);
  }
  if (tensor.splits_sequence && seq_len % tensor.ranks != 0) {
    return fmt::format("--tensor {} does not divide --seq-len {}, as --sequence-parallel needs",
                       tensor.ranks, seq_len);
  }
  return std::nullopt;
}

Fault pipeline_fault(const PipelineOptions& pipeline, const ModelOutline& model) {
  const int stages = count_stages(pipeline);
  const std::int64_t blocks = std::ssize(model.blocks);
  const auto counted = [&] {
    return fmt::format("{} blocks (the embeddings, {} layer{} and the head)", blocks, blocks - 2,
                       blocks == 3 ? "" : "s");
  };
  if (stages > blocks) {
    return fmt::format("--pipeline {}{} makes {} stages, and the model has only {}", pipeline.ranks,
                       is_interleaved(pipeline) ? fmt::format(" --chunks {}", pipeline.chunks) : "",
                       stages, counted());
  }
  const std::vector<int>& given = pipeline.blocks_per_stage;
  if (!given.empty() && (std::ssize(given) != stages || std::ranges::min(given) < 1 ||
                         std::accumulate(given.begin(), given.end(), std::int64_t{0}) != blocks)) {
    return fmt::format("--stages is {}: it must be {} number{} of 1 or more, adding up to {}",
                       fmt::join(given, ","), stages, stages == 1 ? "" : "s", counted());
  }
  return std::nullopt;
}

/// `wanted` with these sizes, less the options that they rule out.
RunLayout resized(RunLayout layout, int pipeline_ranks, int tensor_ranks, const ModelOutline& model,
                  std::int64_t seq_len) {
  PipelineOptions& pipeline = layout.pipeline;
  pipeline.ranks = pipeline_ranks;
  layout.tensor.ranks = tensor_ranks;
  if (seq_len % tensor_ranks != 0) layout.tensor.splits_sequence = false;
  const int most_chunks = static_cast<int>(model.blocks.size()) / pipeline_ranks;
  if (is_interleaved(pipeline) && pipeline.chunks > most_chunks) {
    pipeline.chunks = most_chunks;
    if (most_chunks < 2) pipeline = {.ranks = pipeline_ranks};
  }
  if (pipeline_ranks == 1 || pipeline_fault(pipeline, model)) pipeline.blocks_per_stage.clear();
  layout.shard_group = layout.shard_group > 0 && layout.data_ranks() % layout.shard_group == 0
                           ? layout.shard_group
                           : 0;
  return layout;
}

}  // namespace

Fault fault_of(const RunLayout& layout, const ModelOutline& model, std::int64_t seq_len) {
  if (Fault fault = tensor_fault(layout.tensor, model, seq_len)) return fault;
  if (Fault fault = pipeline_fault(layout.pipeline, model)) return fault;
  const std::int64_t together = std::int64_t{layout.pipeline.ranks} * layout.tensor.ranks;
  if (layout.ranks % together != 0) {
    return fmt::format("--pipeline {} times --tensor {} does not divide -n {}",
                       layout.pipeline.ranks, layout.tensor.ranks, layout.ranks);
  }
  if (layout.shard_group != 0 && layout.data_ranks() % layout.shard_group != 0) {
    return fmt::format("--shard-group is {}: it must divide the {} data rank{}", layout.shard_group,
                       layout.data_ranks(), layout.data_ranks() == 1 ? "" : "s");
  }
  return std::nullopt;
}

std::vector<RunLayout> working_layouts(const RunLayout& wanted, const ModelOutline& model,
                                       std::int64_t seq_len) {
  std::vector<RunLayout> layouts;
  for (int pipeline = 1; pipeline <= wanted.ranks; ++pipeline) {
    if (wanted.ranks % pipeline != 0) continue;
    for (int tensor = 1; tensor <= wanted.ranks / pipeline; ++tensor) {
      if (wanted.ranks / pipeline % tensor != 0) continue;
      const RunLayout layout = resized(wanted, pipeline, tensor, model, seq_len);
      if (!fault_of(layout, model, seq_len)) layouts.push_back(layout);
    }
  }
  const auto apart = [](double one, double other) { return std::abs(std::log(one / other)); };
  std::ranges::stable_sort(layouts, {}, [&](const RunLayout& layout) {
    return apart(layout.pipeline.ranks, wanted.pipeline.ranks) +
           apart(layout.tensor.ranks, wanted.tensor.ranks);
  });
  return layouts;
}

void check_layout(const RunLayout& layout, const ModelOutline& model, std::int64_t seq_len) {
  const Fault fault = fault_of(layout, model, seq_len);
  if (!fault) return;
  std::vector<RunLayout> nearest = working_layouts(layout, model, seq_len);

  // Perhaps only the number of ranks is wrong.
  const std::int64_t unit =
      std::int64_t{layout.pipeline.ranks} * layout.tensor.ranks * std::max(layout.shard_group, 1);
  RunLayout refitted = layout;
  if (const std::int64_t ranks = std::max(layout.ranks / unit * unit, unit); ranks <= INT32_MAX) {
    refitted.ranks = static_cast<int>(ranks);
  }
  if (!fault_of(refitted, model, seq_len)) nearest.insert(nearest.begin() + 1, refitted);

  std::string message = *fault + ". The nearest layouts that work:";
  nearest.resize(std::min(nearest.size(), most_suggestions));
  for (const RunLayout& each : nearest) message += "\n  " + flags_of(each);
  throw UsageError(message);
}

std::string flags_of(const RunLayout& layout) {
  const auto& [ranks, pipeline, tensor, shard_group] = layout;
  const PipelineOptions usual;
  std::string flags = fmt::format("-n {}", ranks);
  if (pipeline.ranks > 1) {
    flags += fmt::format(" --pipeline {}", pipeline.ranks);
    if (pipeline.schedule != usual.schedule) {
      flags += fmt::format(" --schedule {}", word_for(pipeline.schedule));
    }
    if (is_interleaved(pipeline) && pipeline.chunks != usual.chunks) {
      flags += fmt::format(" --chunks {}", pipeline.chunks);
    }
    if (!pipeline.blocks_per_stage.empty()) {
      flags += fmt::format(" --stages {}", fmt::join(pipeline.blocks_per_stage, ","));
    }
  }
  if (tensor.ranks > 1) {
    flags += fmt::format(" --tensor {}", tensor.ranks);
    if (tensor.splits_sequence) flags += " --sequence-parallel";
  }
  if (shard_group != 0) flags += fmt::format(" --shard-group {}", shard_group);
  return flags;
}

std::string describe(const RunLayout& layout, const ModelOutline& model, std::int64_t seq_len) {
  const auto& [ranks, pipeline, tensor, shard_group] = layout;
  std::string text = fmt::format("{} data x {} pipeline x {} tensor ranks", layout.data_ranks(),
                                 pipeline.ranks, tensor.ranks);
  if (tensor.ranks > 1 && tensor.splits_sequence) text += ", with the sequence split";
  if (pipeline.ranks > 1) {
    text += fmt::format("; {}, with {} blocks in the stages", word_for(pipeline.schedule),
                        fmt::join(split_into_stages(model.costs(seq_len), pipeline), " + "));
  }
  return text;
}

}  // namespace stretto::detail::inline apps
