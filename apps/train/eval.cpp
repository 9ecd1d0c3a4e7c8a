// `stretto eval`: a model's loss and perplexity on some data, on any layout.
#include <memory>

#include <CLI/CLI.hpp>

#include "apps/cli/become_rank.hpp"
#include "apps/cli/commands.hpp"
#include "apps/cli/config_file.hpp"
#include "apps/settings/inputs.hpp"
#include "apps/settings/train_flags.hpp"
#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr std::int64_t longest_default_sample = 1024;

struct Flags {
  LaunchFlags launch;
  /// The samples to score stand as one step's batch.
  TrainSettings settings{
      .steps = 1, .seq_len = 1, .global_batch = max_batch, .precision = Precision::fp32};
  bool json = false;
};

int evaluate(const CLI::App& command, Flags flags) {
  const std::optional<ExternalRank> external_rank = external_rank_of(command, flags.launch);
  const int ranks =
      external_rank ? external_rank->size : RankMap(make_job(flags.launch, {}).hosts).size();
  TrainSettings& settings = flags.settings;
  check_values(settings);
  const ModelSource model = open_model(settings.model, {});
  if (model.weights.empty()) {
    refuse(settings.model, "has no weights to evaluate; a run's are in its folder `model`");
  }
  if (command.count("--seq-len") == 0) {
    settings.seq_len = std::min(model.outline.positions, longest_default_sample);
  }
  settings = checked(settings, ranks);
  const Program program{
      .arguments = {sibling_program("stretto-rank"), encode_settings(settings),
                    flags.json ? "eval-json" : "eval"},
      .built_in = true,
      .takes_gpus = settings.device != DeviceChoice::cpu,
      .rank_multiple = settings.pipeline * settings.tensor * settings.shard_group.value_or(1)};
  return external_rank ? become_rank(*external_rank, command, flags.launch, program)
                       : launch_job(flags.launch, program);
}

}  // namespace

Action define_eval(CLI::App& command) {
  auto flags = std::make_shared<Flags>();
  borrow_train_flags(command, flags->settings,
                     {"--model", "--data", "--data-format", "--seq-len", "--micro-batch",
                      "--sharding", "--shard-group", "--pipeline", "--stages", "--tensor",
                      "--sequence-parallel", "--precision", "--device"});
  command.get_option("--model")->required()->type_name("DIR")->description(
      "A Hugging Face folder with weights, or the name of a model that has been downloaded");
  const std::string heading = command.get_option("--data")->required()->get_group();
  command.get_option("--seq-len")
      ->description("Tokens in a sample (the model's positions, up to 1024)");
  command.get_option("--precision")->description("What to compute in: fp32, bf16, fp16 (fp32)");
  add_count_flag(command, "--samples", flags->settings.global_batch, max_batch,
                 "Score only the first N samples (ten million)")
      ->group(heading);
  command.add_flag("--json", flags->json, "Print one JSON object, with every digit");
  add_launch_flags(command, flags->launch);
  add_config_flag(command);
  command.footer("Example: stretto eval -n 2 --model run/model --data held-out.npy");
  return [flags, &command] { return evaluate(command, *flags); };
}

}  // namespace stretto::detail::inline apps
