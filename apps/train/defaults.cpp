#include "apps/train/defaults.hpp"

#include <algorithm>
#include <ranges>

#include <fmt/format.h>

#include "apps/plan/report.hpp"
#include "apps/plan/search.hpp"
#include "apps/settings/inputs.hpp"

namespace stretto::detail::inline apps {
namespace {

/// The most by which a larger microbatch may grow a CPU rank's activations. A CPU gains nothing
/// from more, and shares its memory with all else.
constexpr double cpu_activation_bytes = 0x1p31;
/// The rest is for what the plan misjudges.
constexpr double usable_share_of_gpu = 0.9;
/// With this many microbatches for each of its ranks, a pipeline of equal stages idles under a
/// fifth of the time.
constexpr std::int64_t microbatches_per_pipeline_rank = 4;
/// The size of a reproducible run's microbatch must not follow its ranks, so it is for this many.
constexpr std::int64_t reproducible_microbatches = 8;
/// A measured peak is within this factor of the plan's.
constexpr double plan_error = 1.07;
constexpr const char* as_stored = "as the run has stored it";

template <class Value>
struct Choice {
  Value value;
  std::string reason;
};

std::int64_t divide_up(std::int64_t total, std::int64_t parts) {
  return (total + parts - 1) / parts;
}

/// A GPU's budget leaves out its context and NCCL's buffers.
double budgeted(const Memory& memory, bool on_gpus) {
  return memory.training_bytes - (on_gpus ? memory.parts.process : 0);
}

Choice<Precision> choose_precision(const TrainSettings& settings, const std::optional<Gpus>& gpus) {
  const Precision precision = precision_for(settings, gpus && gpus->has_bf16);
  if (settings.tf32 == true) return {precision, "for --tf32"};
  if (!gpus) return {precision, "as always on a CPU"};
  if (!gpus->has_bf16) return {precision, fmt::format("since {} has no bf16", gpus->name)};
  return {precision,
          fmt::format("since {} has it; --precision fp32 is exact, and slow", gpus->name)};
}

// A data rank's share of the batch is cut evenly, into as few microbatches as will do.
Choice<std::int64_t> choose_micro_batch(TrainSettings settings, const ModelOutline& model,
                                        int ranks, const std::optional<Gpus>& gpus,
                                        int most_ranks = 0) {
  const int data_ranks = std::max(ranks, most_ranks) / (settings.pipeline * settings.tensor);
  const std::int64_t share = divide_up(
      settings.global_batch, settings.reproducible ? reproducible_microbatches : data_ranks);
  const auto evened = [&](std::int64_t most) { return divide_up(share, divide_up(share, most)); };
  Choice<std::int64_t> largest{share, "a data rank's whole share of the batch"};
  if (settings.reproducible || most_ranks > ranks) {
    largest.reason =
        fmt::format("for up to {} data ranks", divide_up(settings.global_batch, share));
  } else if (settings.pipeline > 1) {
    const std::int64_t most = share / (microbatches_per_pipeline_rank * settings.pipeline);
    largest = {evened(std::max<std::int64_t>(most, 1)), "to keep the pipeline busy"};
  }

  const auto memory_with = [&](std::int64_t size) {
    settings.micro_batch = size;
    return planned_memory(settings, model, ranks, gpus.has_value());
  };
  const std::optional<Memory> least = memory_with(1);
  if (!least) return {1, "since the pipeline is too long to plan"};
  const auto fits = [&](std::int64_t size) {
    const Memory memory = memory_with(size).value();
    if (settings.memory) {
      return room_within(settings.memory->bytes, plan_error * budgeted(memory, gpus.has_value())) >=
             0;
    }
    return gpus ? memory.peak_bytes <= usable_share_of_gpu * gpus->free_bytes
                : memory.parts.activations - least->parts.activations <= cpu_activation_bytes;
  };
  if (fits(largest.value)) return largest;

  const std::string room =
      settings.memory ? "--memory"
      : gpus          ? fmt::format("the {} that are free on each GPU", amount(gpus->free_bytes))
                      : amount(cpu_activation_bytes) + " of activations";
  const auto sizes = std::views::iota(std::int64_t{1}, largest.value);
  const auto most =
      static_cast<std::int64_t>(std::ranges::partition_point(sizes, fits) - sizes.begin());
  if (most > 0) return {evened(most), "to fit " + room};
  return {1, fmt::format("and even that may not fit {}: see --recompute and `stretto plan`", room)};
}

// Fewer ranks, smaller GPUs or a wider type may leave no room for the stored size. The stored size
// may take all the free memory, with no margin, so that it does not change just because a little
// less is free than before.
Choice<std::int64_t> resume_micro_batch(std::int64_t stored, TrainSettings settings,
                                        const ModelOutline& model, int ranks,
                                        const std::optional<Gpus>& gpus) {
  settings.micro_batch = stored;
  const auto memory = gpus ? planned_memory(settings, model, ranks, true) : std::nullopt;
  if (memory && memory->peak_bytes > gpus->free_bytes && !settings.reproducible) {
    const auto [size, reason] = choose_micro_batch(settings, model, ranks, gpus);
    if (size < stored) return {size, fmt::format("in place of the stored {}, {}", stored, reason)};
  }
  const int data_ranks = layout_of(settings, ranks).data_ranks();
  if (stored > 1 && divide_up(settings.global_batch, stored) < data_ranks)
    return {stored,
            fmt::format("{}, which leaves some ranks no work; see --micro-batch", as_stored)};
  return {stored, as_stored};
}

}  // namespace

std::vector<std::string> choose_defaults(TrainSettings& settings, const ModelOutline& model,
                                         int ranks, const std::optional<Gpus>& gpus,
                                         const std::optional<StoredChoices>& stored,
                                         int most_ranks) {
  std::vector<std::string> lines;
  if (!settings.precision) {
    const auto [precision, reason] = stored && settings.tf32 != true
                                         ? Choice<Precision>{stored->precision, as_stored}
                                         : choose_precision(settings, gpus);
    settings.precision = precision;
    lines.push_back(fmt::format("precision: {}, {}", word_for(precision), reason));
  }
  if (!settings.tf32) {
    settings.tf32 = stored && stored->tf32;
    if (*settings.tf32) lines.push_back(fmt::format("tf32: on, {}", as_stored));
  }
  if (!settings.micro_batch) {
    const auto [size, reason] =
        stored ? resume_micro_batch(stored->micro_batch, settings, model, ranks, gpus)
               : choose_micro_batch(settings, model, ranks, gpus, most_ranks);
    settings.micro_batch = size;
    lines.push_back(fmt::format("microbatch: {}, {}", size, reason));
  }
  return lines;
}

void check_budget(TrainSettings settings, const ModelOutline& model, int ranks, bool on_gpus) {
  if (!settings.memory) return;
  settings.precision = precision_for(settings, on_gpus);
  settings.micro_batch = settings.micro_batch.value_or(1);
  const std::optional<Memory> least = planned_memory(settings, model, ranks, on_gpus);
  // What the process itself takes is the least certain part.
  if (!least || settings.memory->bytes * plan_error >=
                    least->training_bytes - (least->parts.process / (on_gpus ? 1 : 2)))
    return;
  throw UsageError(fmt::format(
      "no choice fits in --memory: a rank needs about {}, unless the job has more ranks or smaller "
      "microbatches",
      least_budget(plan_error * budgeted(*least, on_gpus))));
}

std::optional<Memory> planned_memory(const TrainSettings& settings, const ModelOutline& model,
                                     int ranks, bool on_gpus) {
  const PlanRequest request{.model = model,
                            .cluster = {.ranks = ranks, .has_gpus = on_gpus},
                            .seq_len = settings.seq_len,
                            .global_batch = settings.global_batch,
                            .precision = settings.precision.value(),
                            .moments = moments_of(settings),
                            .offloads = settings.offload,
                            .wire = settings.wire};
  const bool is_auto = settings.sharding == Sharding::automatic;
  return memory_of(request,
                   {layout_of(settings, ranks), is_auto ? Sharding::fsdp : settings.sharding,
                    settings.recompute || (is_auto && settings.memory),
                    std::min(settings.micro_batch.value(), settings.global_batch)});
}

}  // namespace stretto::detail::inline apps
