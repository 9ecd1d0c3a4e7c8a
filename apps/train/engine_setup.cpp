#include "apps/train/engine_setup.hpp"

#include <fmt/format.h>

#include "apps/settings/record.hpp"
#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/memory/memory_use.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline apps {

std::optional<Gpus> gather_gpu_facts(const World& world) {
  RankRuntime& runtime = WorldAccess::rank_context(world)->runtime();
  const std::optional<GpuFacts> own = gpu_facts(runtime.device());
  if (!own) return std::nullopt;
  const auto all = gather_values(world, Gpus{own->name, own->has_bf16, share_of_free_bytes(world)});
  Gpus least = std::ranges::min(all, {}, &Gpus::has_bf16);
  least.free_bytes = std::ranges::min(all, {}, &Gpus::free_bytes).free_bytes;
  return least;
}

Optimizer optimizer_for(const TrainSettings& settings) {
  if (settings.optimizer == OptimizerKind::sgd) {
    return Sgd{
        .lr = settings.lr, .momentum = settings.momentum, .weight_decay = settings.weight_decay};
  }
  if (settings.optimizer == OptimizerKind::muon) {
    Muon muon{.lr = settings.lr,
              .beta1 = settings.beta1,
              .beta2 = settings.beta2,
              .weight_decay = settings.weight_decay};
    if (settings.momentum > 0) muon.momentum = settings.momentum;
    // Only the parameters of the layers have a number in their names.
    muon.matches = [](const ParameterInfo& parameter) {
      return parameter.name.find_first_of("0123456789") != std::string::npos;
    };
    return muon;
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
          .offload = settings.offload,
          .memory_bytes = static_cast<std::uint64_t>(settings.memory.value_or(ByteSize{}).bytes),
          .wire = settings.wire,
          .reproducible = settings.reproducible,
          .repeat_every = settings.repeat_every.value_or(EngineOptions().repeat_every)};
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

RunInputs agree_on_inputs(const World& world, const TrainSettings& settings,
                          const std::optional<SavedRun>& saved) {
  std::optional<ModelSource> model;
  Pins pins;
  std::vector<std::string> remarks;
  const bool is_restart = saved && saved->is_own;
  refuse_on_every_rank(world, [&] {
    if (!saved) model = open_model(settings.model, settings.dropout);
    if (world.rank() != 0) return;
    // For a new run, the command has already printed these remarks.
    std::vector<std::string> made;
    pins = is_restart ? saved->inputs.pins
           : saved    ? pins_for_resume(settings, saved->inputs, remarks)
                      : pin_inputs(settings, *model, made);
  });
  pins = from_first_rank(world, pins);
  const bool has_other_paths =
      from_first_rank(world, std::pair(settings.data, settings.val_data)) !=
      std::pair(settings.data, settings.val_data);

  std::optional<RunInputs> inputs;
  refuse_on_every_rank(world, [&] {
    if (has_other_paths) relocate(pins, settings);
    if (!model) {
      model = model_of_config(pins.model.config, settings.dropout);
    } else if (const PinnedModel own = pin_model(*model);
               own.config != pins.model.config || own.weights != pins.model.weights) {
      refuse(settings.model, "is not the same on every host");
    }
    inputs = open_inputs(settings, std::move(pins), std::move(*model));
    // A restart skips these checks. It finds a changed file when it reads it, and can then save
    // before it stops.
    if (is_restart) return;
    if (saved) check_inputs(settings, *inputs, world.size());
    if (world.rank() == 0 || WorldAccess::rank_context(world)->runtime().position().local_rank != 0)
      return;
    try {
      inputs->training.verify();
      if (inputs->validation) inputs->validation->verify();
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("on the host of rank {}, {}; every host needs the same files",
                                   world.rank(), error.what()));
    }
  });
  for (const std::string& remark : remarks) warn(remark);
  return std::move(inputs).value();
}

}  // namespace stretto::detail::inline apps
