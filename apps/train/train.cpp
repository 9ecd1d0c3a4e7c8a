// `stretto train`, and `stretto demo`, which is `train` with a default for everything.
#include <memory>
#include <utility>

#include <CLI/CLI.hpp>

#include "apps/cli/become_rank.hpp"
#include "apps/cli/commands.hpp"
#include "apps/cli/config_file.hpp"
#include "apps/cli/launch_flags.hpp"
#include "apps/settings/inputs.hpp"
#include "apps/settings/record.hpp"
#include "apps/settings/settings_file.hpp"
#include "apps/settings/train_flags.hpp"
#include "apps/train/defaults.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/hosts/slurm.hpp"
#include "stretto/training/checkpoints/format/folder.hpp"

namespace stretto::detail::inline apps {
namespace {

struct Flags {
  LaunchFlags launch;
  TrainSettings training;
};

int rank_multiple_of(const TrainSettings& settings) {
  const std::int64_t grid = std::int64_t{settings.pipeline} * settings.tensor;
  return static_cast<int>(std::clamp<std::int64_t>(
      std::min<std::int64_t>(grid, max_ranks) * settings.shard_group.value_or(1), 1, max_ranks));
}

int count_ranks_for(const Flags& flags) {
  return count_ranks(
      make_job(flags.launch, {.rank_multiple = rank_multiple_of(flags.training)}).hosts);
}

// The ranks keep the precision and the microbatch, since those must suit their devices.
void keep_stored_settings(CLI::App& command, Configs& configs, Flags& flags) {
  const std::optional<std::string>& out = flags.training.out;
  const auto file = flags.training.resume && out ? find_settings_file(*out) : std::nullopt;
  if (!file) return;
  std::set<std::string> skipped{"out",        "precision", "tf32",       "micro_batch",
                                "time_limit", "trace",     "trace_steps"};
  // The ranks of a run may have been on other hosts, or other GPUs.
  const std::optional<ExternalRank> external_rank = external_rank_of(command, flags.launch);
  const bool is_open = !external_rank && !configs.is_given("--ranks") &&
                       !configs.is_given("--hosts") && !configs.is_given("--hostfile") &&
                       visible_gpus() == 0 && allocated_hosts().empty();
  const std::int64_t stored = Configs::number_in(*file, "ranks").value_or(0);
  const bool keeps_ranks = is_open && stored <= std::max(usable_cores(), 8);
  if (!keeps_ranks) skipped.insert("ranks");
  // A grid is kept whole or not at all.
  const bool has_same_ranks =
      keeps_ranks || stored == (external_rank ? external_rank->size : count_ranks_for(flags));
  if (!has_same_ranks || configs.is_given("--pipeline") || configs.is_given("--tensor")) {
    skipped.insert(
        {"shard_group", "pipeline", "schedule", "chunks", "stages", "tensor", "sequence_parallel"});
  }
  if (configs.is_given("--schedule") || configs.is_given("--chunks"))
    skipped.insert({"chunks", "stages"});
  const bool names_held_out = configs.is_given("--val-data");
  configs.apply(*file, skipped);

  // No flag could take it away.
  TrainSettings& settings = flags.training;
  if (!settings.change_inputs || names_held_out) return;
  std::erase_if(settings.val_data, [](const std::string& place) {
    const bool has_gone = !is_taken(place) && place.find_first_of("*?[") == place.npos;
    if (has_gone) warn(shown(place) + " has gone, and is dropped from --val-data");
    return has_gone;
  });
  if (settings.val_data.empty() && command.count("--eval-every") > 0) settings.eval_every.reset();
}

// With --resume, what is required may yet come from the run's folder.
std::shared_ptr<std::vector<CLI::Option*>> put_off_requirements(CLI::App& command) {
  auto required = std::make_shared<std::vector<CLI::Option*>>();
  command.get_option("--resume")
      ->callback_priority(CLI::CallbackPriority::PreRequirementsCheck)
      ->each([required, &command](const std::string& /*value*/) {
        for (CLI::Option* option : command.get_options()) {
          if (option->get_required()) required->push_back(option->required(false));
        }
      });
  return required;
}

Action define_training(CLI::App& command, Flags defaults) {
  auto flags = std::make_shared<Flags>(std::move(defaults));
  flags->launch.max_restarts = 3;
  add_launch_flags(command, flags->launch);
  add_long_job_flags(command, flags->launch);
  add_train_flags(command, flags->training);
  const std::shared_ptr<Configs> configs = add_config_flag(command);
  return [flags, configs, required = put_off_requirements(command), &command] {
    keep_stored_settings(command, *configs, *flags);
    for (const CLI::Option* option : *required) {
      if (option->count() == 0)
        throw UsageError(option->get_name() + " is required, unless --out has a run that gives it");
    }
    const std::optional<ExternalRank> external_rank = external_rank_of(command, flags->launch);
    const int ranks = external_rank ? external_rank->size : count_ranks_for(*flags);
    // A config may have it for `stretto plan`.
    if (flags->training.memory && flags->training.sharding != Sharding::automatic) {
      warn("--memory has no effect without --sharding auto");
      flags->training.memory.reset();
    }
    const TrainSettings settings = checked(flags->training, ranks);
    if (settings.memory && !settings.resume) {
      const bool on_gpus = settings.device == DeviceChoice::cuda ||
                           (settings.device == DeviceChoice::automatic && visible_gpus() > 0);
      check_budget(settings, open_model(settings.model, settings.dropout).outline, ranks, on_gpus);
    }
    // The default would follow the number of ranks, and the bits would follow that.
    if (settings.reproducible && flags->launch.threads == 0) flags->launch.threads = 1;
    const Program program{.arguments = {sibling_program("stretto-rank"), encode_settings(settings)},
                          .log_folder = settings.out ? logs_folder(*settings.out) : "",
                          .built_in = true,
                          .takes_gpus = settings.device != DeviceChoice::cpu,
                          .rank_multiple = rank_multiple_of(settings),
                          .events_file = settings.out ? events_file(*settings.out) : ""};
    if (external_rank) return become_rank(*external_rank, command, flags->launch, program);
    const bool writes = settings.out && !flags->launch.dry_run;
    const auto reserved = writes ? reserve_folder(*settings.out) : nullptr;
    // Another job may have come and gone since the checks.
    if (writes) check_run_folder(*settings.out, settings.resume);
    return launch_job(flags->launch, program);
  };
}

}  // namespace

Action define_train(CLI::App& command) {
  Action action = define_training(command, {});
  command.get_option("--data")->required();
  command.get_option("--out")->required();
  command.footer(
      "Examples:\n"
      "stretto train -n 2 --model gpt2-nano --data book.txt --out run \\\n"
      "  --steps 2000 --seq-len 64 --global-batch 12 --lr 1e-3\n"
      "stretto train -n 2 --model distilbert/distilgpt2 --data 'shards/*.npy' --out tuned \\\n"
      "  --steps 100 --seq-len 256 --global-batch 8 --lr 5e-5\n"
      "stretto train --out run --resume");
  return action;
}

Action define_demo(CLI::App& command) {
  command.footer(
      "It trains gpt2-tiny on a built-in page of text, and writes nothing without --out.\n"
      "Example: stretto demo -n 4 --sharding zero2");
  return define_training(command, {.launch = {.ranks = 2},
                                   .training = {.model = "gpt2-tiny",
                                                .steps = 600,
                                                .seq_len = 32,
                                                .global_batch = 32,
                                                .lr = 5e-3,
                                                .min_lr = 1e-4,
                                                .warmup = 30,
                                                .lr_schedule = Decay::cosine,
                                                .generate = 400,
                                                .prompt = "A fugue begins",
                                                .temperature = 0.3}});
}

}  // namespace stretto::detail::inline apps
