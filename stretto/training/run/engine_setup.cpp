#include "stretto/training/run/engine_setup.hpp"

#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/site.hpp"
#include "stretto/training/run/record.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail {

std::optional<Gpus> survey_gpus(const World& world) {
  Node& node = WorldAccess::site(world)->node();
  const std::optional<GpuFacts> own = gpu_facts(node.device());
  if (!own) return std::nullopt;
  // Ranks may share a GPU. Once this returns, each has opened its own, and so has its context.
  const std::pair place(node.placement().host, own->address);
  const auto sharers = static_cast<double>(std::ranges::count(gather_values(world, place), place));
  const auto free = static_cast<double>(free_gpu_bytes(node.device()));
  const auto all = gather_values(world, Gpus{own->name, own->has_bf16, free / sharers});
  Gpus least = std::ranges::min(all, {}, &Gpus::has_bf16);
  least.free_bytes = std::ranges::min(all, {}, &Gpus::free_bytes).free_bytes;
  return least;
}

Optimizer optimizer_for(const TrainSettings& settings) {
  if (settings.optimizer == OptimizerKind::sgd) {
    return Sgd{
        .lr = settings.lr, .momentum = settings.momentum, .weight_decay = settings.weight_decay};
  }
  return AdamW{.lr = settings.lr,
               .beta1 = settings.beta1,
               .beta2 = settings.beta2,
               .weight_decay = settings.weight_decay};
}

EngineOptions options_for(const TrainSettings& settings, const RunLayout& layout) {
  const ParameterGroup biases_and_norms{
      .matches = [](const ParameterInfo& parameter) { return parameter.shape.size() < 2; },
      .weight_decay = 0.0};
  return {.sharding = settings.sharding,
          .shard_group = layout.shard_group,
          .pipeline = layout.pipeline,
          .tensor = layout.tensor,
          .precision = settings.precision.value(),
          .recompute = settings.recompute,
          .clip = settings.clip,
          .groups = {biases_and_norms},
          .schedule = WarmupDecay{.warmup = settings.warmup,
                                  .steps = settings.steps,
                                  .decay = settings.lr_schedule,
                                  .min_lr = settings.min_lr},
          .seed = static_cast<std::uint64_t>(settings.seed),
          .offload = settings.offload};
}

CheckpointOptions checkpoint_options_for(const TrainSettings& settings,
                                         std::function<void(const CheckpointEvent&)> report) {
  using Seconds = std::chrono::duration<double>;
  const Cadence cadence = settings.checkpoint_every.value_or(Cadence{});
  CheckpointOptions options{.folder = settings.out ? checkpoints_folder(*settings.out) : "",
                            .every_steps = cadence.steps,
                            .every = Seconds(cadence.seconds),
                            .keep = settings.keep,
                            .report = std::move(report)};
  if (settings.time_limit) {
    const Seconds end(settings.start_time + settings.time_limit->seconds);
    options.deadline.emplace(std::chrono::duration_cast<std::chrono::milliseconds>(end));
  }
  return options;
}

}  // namespace stretto::detail
