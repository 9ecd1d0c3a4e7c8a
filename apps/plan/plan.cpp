// `stretto plan`, which starts nothing and allocates no model.
#include <algorithm>
#include <memory>
#include <numeric>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "apps/cli/commands.hpp"
#include "apps/cli/config_file.hpp"
#include "apps/models/source.hpp"
#include "apps/plan/plan_flags.hpp"
#include "apps/plan/report.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr int usual_ranks_per_host = 8;
/// Round figures for a few cores on 10-gigabit Ethernet, and for a data centre's GPU.
constexpr Speeds cpu_speeds{.flops = 100e9, .host_bytes = 5e9, .network_bytes = 150e6};
constexpr Speeds gpu_speeds{.flops = 400e12, .host_bytes = 300e9, .network_bytes = 25e9};
constexpr double gpu_fp32_flops = 40e12;

bool is_given(const CLI::App& command, const std::string& flag) {
  const CLI::Option* option = command.get_option_no_throw(flag);
  return option != nullptr && option->count() > 0;
}

Hardware cluster_of(const CLI::App& command, const PlanFlags& flags) {
  Hardware cluster{.ranks = static_cast<int>(flags.ranks.value_or(0)),
                   .memory_bytes = flags.memory_bytes};
  const bool names_hosts =
      std::ranges::any_of(std::array{"--hostfile", "--hosts", "--include", "--exclude"},
                          [&](const char* flag) { return is_given(command, flag); });
  if (flags.ranks_per_host && (names_hosts || !flags.ranks)) {
    throw UsageError("--ranks-per-host needs -n, and does not go with flags that name hosts");
  }
  if (names_hosts || !flags.ranks) {
    LaunchFlags launch = flags.launch;
    launch.ranks = cluster.ranks;
    cluster.ranks = cluster.ranks_per_host = 0;
    // Only the places where one host ends and another begins can divide a group.
    for (const Host& host : make_job(launch, {}).hosts) {
      cluster.ranks_per_host = std::gcd(cluster.ranks_per_host, cluster.ranks);
      cluster.ranks += host.ranks;
    }
    if (cluster.ranks_per_host == 0) cluster.ranks_per_host = cluster.ranks;
  } else {
    cluster.ranks_per_host = std::min(
        static_cast<int>(flags.ranks_per_host.value_or(usual_ranks_per_host)), cluster.ranks);
  }

  const DeviceChoice device = flags.training.device;
  cluster.has_gpus =
      device == DeviceChoice::automatic ? visible_gpus() > 0 : device == DeviceChoice::cuda;
  Speeds usual = cluster.has_gpus ? gpu_speeds : cpu_speeds;
  if (cluster.has_gpus && precision_for(flags.training, /*has_bf16=*/true) == Precision::fp32) {
    usual.flops = flags.training.tf32 == true ? gpu_speeds.flops / 2 : gpu_fp32_flops;
  }
  cluster.speeds = {flags.flops.value_or(usual.flops), flags.host_bytes.value_or(usual.host_bytes),
                    flags.network_bytes.value_or(usual.network_bytes)};
  return cluster;
}

Choices choices_of(const CLI::App& command, const PlanFlags& flags) {
  const TrainSettings& given = flags.training;
  Choices choices{.shard_group = given.shard_group,
                  .chunks = given.chunks.value_or(PipelineOptions().chunks),
                  .blocks_per_stage = given.stages,
                  .micro_batch = given.micro_batch};
  if (is_given(command, "--sharding")) choices.sharding = given.sharding;
  if (is_given(command, "--schedule")) choices.schedule = given.schedule;
  // Without shapes, there is nothing by which to make these choices.
  const bool is_bare = flags.parameters.has_value();
  if (is_bare || is_given(command, "--pipeline")) choices.pipeline = given.pipeline;
  if (is_bare || is_given(command, "--tensor")) choices.tensor = given.tensor;
  const bool engine_chooses = choices.sharding == Sharding::automatic;
  if (is_bare || engine_chooses || given.recompute || flags.no_recompute)
    choices.recompute = given.recompute;
  if (is_bare || given.sequence_parallel || flags.no_sequence_parallel) {
    choices.splits_sequence = given.sequence_parallel;
  }
  if (is_bare) {
    choices.shard_group = given.shard_group.value_or(0);
    choices.micro_batch = given.micro_batch.value_or(1);
  }
  return choices;
}

/// Checks the settings, after filling in those that `train` requires and a plan does not.
TrainSettings checked_settings(const CLI::App& command, const PlanFlags& flags, int ranks) {
  TrainSettings settings = flags.training;
  settings.steps = 1;
  if (flags.parameters) {
    settings.model = "--parameters";
    settings.seq_len = 1;
    if (!is_given(command, "--global-batch")) {
      settings.global_batch = std::max(ranks / std::max(settings.tensor, 1), 1);
    }
  } else if (!is_given(command, "--model")) {
    throw UsageError("give --model or --parameters");
  } else if (!is_given(command, "--seq-len") || !is_given(command, "--global-batch")) {
    throw UsageError("--model needs --seq-len and --global-batch");
  }
  check_values(settings);
  if (settings.micro_batch > settings.global_batch) settings.micro_batch = settings.global_batch;
  return settings;
}

ModelOutline model_of(const PlanFlags& flags, const Choices& choices) {
  const TrainSettings& given = flags.training;
  if (flags.parameters) {
    const int blocks = std::min(given.pipeline * choices.chunks, 2 * most_planned_stages);
    return outline_of_count(static_cast<std::int64_t>(*flags.parameters), blocks);
  }
  ModelOutline model = open_model(given.model, given.dropout).outline;
  if (given.seq_len > model.positions) {
    throw UsageError(fmt::format("--seq-len is {}, and {} has only {} positions", given.seq_len,
                                 shown(given.model), model.positions));
  }
  return model;
}

PlanRequest request_of(const CLI::App& command, PlanFlags flags) {
  PlanRequest request{.cluster = cluster_of(command, flags)};
  const TrainSettings& settings = flags.training =
      checked_settings(command, flags, request.cluster.ranks);
  request.choices = choices_of(command, flags);
  request.model = model_of(flags, request.choices);
  request.seq_len = settings.seq_len;
  request.global_batch = settings.global_batch;
  request.precision = precision_for(settings, request.cluster.has_gpus);
  request.tf32 = settings.tf32 == true;
  request.offloads = settings.offload;
  request.wire = settings.wire;
  request.moments = moments_of(settings);
  request.gradient_bytes = flags.gradient_bytes.value_or(request.gradient_bytes);
  if (request.gradient_bytes != 4 && request.gradient_bytes != request.number_bytes()) {
    throw UsageError("--gradient-bytes must be 4, or 2 with --precision bf16 or fp16");
  }
  return request;
}

}  // namespace

Action define_plan(CLI::App& command) {
  auto flags = std::make_shared<PlanFlags>();
  add_plan_flags(command, *flags);
  add_config_flag(command);
  command.footer(
      "A layout's flag that you leave out is chosen by the plan, whatever its default in train.\n"
      "Example: stretto plan --model llama-8b --seq-len 4096 --global-batch 256 -n 64 "
      "--device cuda --memory 80GB");
  return [flags, &command] {
    const PlanRequest request = request_of(command, *flags);
    const std::vector<Estimate> estimates = plan(request);
    ReportOptions options{.has_timeline = flags->timeline};
    if (flags->top) options.rows = static_cast<std::size_t>(*flags->top);
    fmt::print("{}", (flags->json ? plan_json : plan_text)(request, estimates, options));
    return estimates.front().fits ? 0 : 1;
  };
}

}  // namespace stretto::detail::inline apps
