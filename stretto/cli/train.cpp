// `stretto train`, and `stretto demo`, which is `train` with a default for everything.
#include <memory>
#include <utility>

#include <CLI/CLI.hpp>

#include "stretto/actors/roster.hpp"
#include "stretto/cli/become_rank.hpp"
#include "stretto/cli/commands.hpp"
#include "stretto/cli/config_file.hpp"
#include "stretto/cli/launch_flags.hpp"
#include "stretto/cli/train_flags.hpp"
#include "stretto/training/checkpoints/folder.hpp"
#include "stretto/training/run/inputs.hpp"
#include "stretto/training/run/record.hpp"

namespace stretto::detail {
namespace {

struct Flags {
  LaunchFlags launch;
  TrainSettings training;
};

Action define_training(CLI::App& command, Flags defaults) {
  auto flags = std::make_shared<Flags>(std::move(defaults));
  flags->launch.max_restarts = 3;
  add_launch_flags(command, flags->launch);
  add_train_flags(command, flags->training);
  add_config_flag(command);
  return [flags, &command] {
    const std::optional<Guest> guest = guest_of(command, flags->launch);
    const int ranks = guest ? guest->size : Roster(make_job(flags->launch, {}).hosts).size();
    const TrainSettings settings = checked(flags->training, ranks);
    const Program program{
        .arguments = {sibling_program("stretto-rank"), encode_settings(settings)},
        .log_folder = settings.out ? logs_folder(*settings.out) : "",
        .built_in = true,
        .takes_gpus = settings.device != DeviceChoice::cpu,
        .rank_multiple = settings.pipeline * settings.tensor * settings.shard_group.value_or(1),
        .events_file = settings.out ? events_file(*settings.out) : ""};
    if (guest) return become_rank(*guest, command, flags->launch, program);
    const bool writes = settings.out && !flags->launch.dry_run;
    const auto reserved = writes ? reserve_folder(*settings.out) : nullptr;
    return launch(flags->launch, program);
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
      "stretto train --config run/settings.toml --resume");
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

}  // namespace stretto::detail
