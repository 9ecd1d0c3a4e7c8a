#include "apps/settings/train_flags.hpp"

#include <charconv>
#include <functional>
#include <ranges>
#include <type_traits>

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "apps/models/presets.hpp"
#include "apps/settings/quantity.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

template <class Enum>
std::string choices(std::string_view separator) {
  return fmt::to_string(fmt::join(std::views::keys(words_for(Enum{})), separator));
}

/// Stricter than CLI11, which takes "" for 0 and "010" for 8.
template <class T>
void parse(const std::string& flag, const std::string& text, T& value) {
  const auto wrong = [&](const std::string& wanted) {
    return UsageError(fmt::format("{} is {}: it must be {}", flag, shown(text), wanted));
  };
  if constexpr (std::is_enum_v<T>) {
    for (const auto& [word, meaning] : words_for(value)) {
      if (word != text) continue;
      value = meaning;
      return;
    }
    throw wrong("one of " + choices<T>(", "));
  } else if constexpr (std::is_arithmetic_v<T>) {
    const char* end = text.data() + text.size();
    const auto [rest, error] = std::from_chars(text.data(), end, value);
    if (error == std::errc::result_out_of_range)
      throw UsageError(fmt::format("{} is {}, which is out of range", flag, shown(text)));
    if (error != std::errc() || rest != end) {
      throw wrong(std::is_integral_v<T> ? "a whole number" : "a number");
    }
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = text;
  } else if constexpr (std::is_same_v<T, std::vector<int>>) {
    if (text.empty()) throw wrong("numbers with commas between");
    value.clear();
    for (const auto part : std::views::split(text, ',')) {
      parse("a number of " + flag, std::string(part.begin(), part.end()), value.emplace_back());
    }
  } else if constexpr (std::is_same_v<T, TimeSpan>) {
    const auto span = parse_time_span(text);
    if (!span) throw wrong("a time such as 90s, 20m, 1h30m or 4:00:00");
    value = *span;
  } else if constexpr (std::is_same_v<T, ByteSize>) {
    value = {parse_quantity(flag, text, memory_size)};
  } else if constexpr (std::is_same_v<T, Cadence>) {
    value = {.seconds = parse_time_span(text).value_or(TimeSpan{}).seconds};
    if (value.seconds > 0 || text == "never") return;
    if (text.find_first_not_of("0123456789") == text.npos) parse(flag, text, value.steps);
    if (value.steps < 1) throw wrong("a number of steps, a time such as 20m, or never");
  } else {
    parse(flag, text, value.emplace());
  }
}

/// Declares flags under one heading of the help.
struct Group {
  CLI::App& command;
  const char* heading;

  template <class T>
  CLI::Option* add(const std::string& flag, T& value, const std::string& type,
                   std::string help) const {
    if constexpr (std::is_enum_v<T>) {
      help += fmt::format(": {} ({})", choices<T>(", "), word_for(value));
    } else if constexpr (std::is_floating_point_v<T>) {
      help += fmt::format(" ({})", value);
    } else if constexpr (std::is_integral_v<T>) {
      if (value != 0) help += fmt::format(" ({})", value);
    }
    const auto store = [flag, &value](const std::string& text) { parse(flag, text, value); };
    // As in Python's argparse, so that a script may override a flag by adding it.
    return command.add_option_function<std::string>(flag, store, help)
        ->type_name(type)
        ->group(heading)
        ->take_last();
  }

  void add_paths(const std::string& flag, std::vector<std::string>& paths, const char* help) const {
    command.add_option(flag, paths, help)->type_name("PATH")->group(heading);
  }
};

}  // namespace

void add_train_flags(CLI::App& command, TrainSettings& settings) {
  const Group inputs{command, "Model and data"};
  inputs
      .add("--model", settings.model, "DIR|PRESET",
           "A Hugging Face folder, the name of a downloaded model, or one of " + preset_names())
      ->required(settings.model.empty());
  inputs.add("--dropout", settings.dropout, "P", "Override every dropout rate of the model");
  inputs.add_paths(
      "--data", settings.data,
      "Files, folders or patterns: tokens (.npy, .bin), or text (.jsonl too), in which a "
      "byte is a token; repeatable");
  inputs.add_paths("--val-data", settings.val_data,
                   "Held-out data, evaluated at the last step; repeatable");
  inputs.add("--data-format", settings.data_format, "FORMAT", "How to read the files");
  inputs.add("--seq-len", settings.seq_len, "T", "Tokens in a sample")
      ->required(settings.seq_len == 0);
  inputs.add("--seed", settings.seed, "N", "Decides initial weights, data order and dropout (0)");
  command.add_flag("--no-shuffle", settings.no_shuffle, "Take samples in the order of the file")
      ->group(inputs.heading);

  const Group layout{command, "Batches and layout"};
  layout.add("--steps", settings.steps, "N", "Updates to make")->required(settings.steps == 0);
  layout.add("--global-batch", settings.global_batch, "B", "Samples in a step, over all ranks")
      ->required(settings.global_batch == 0);
  layout.add("--micro-batch", settings.micro_batch, "M",
             "Samples in one pass of one rank (from the layout, and a GPU's free memory)");
  layout.add("--sharding", settings.sharding, "MODE", "What the data ranks divide among them");
  layout.add("--memory", settings.memory, "SIZE",
             "The most that --sharding auto lets a rank take, as in 600MiB (from what is free)");
  layout.add("--wire", settings.wire, "DTYPE",
             "What gradients travel in, and with int8 gathered weights too");
  command
      .add_flag("--reproducible", settings.reproducible,
                "The same bits on any number of data ranks, for one --micro-batch and --threads")
      ->group(layout.heading);
  layout.add("--repeat-every", settings.repeat_every, "N",
             "With --reproducible, check one microbatch in N on another rank; 0 is never (128)");
  layout.add("--shard-group", settings.shard_group, "N",
             "Shard within groups of N data ranks, and replicate across them");
  layout.add("--pipeline", settings.pipeline, "N", "Ranks that a microbatch passes through");
  layout.add("--schedule", settings.schedule, "NAME", "The pipeline's order of work");
  layout.add("--chunks", settings.chunks, "N", "Stages of each rank, when interleaved (2)");
  layout.add("--stages", settings.stages, "A,B,...",
             "Blocks in each stage, counting the embeddings and the head (balanced)");
  layout.add("--tensor", settings.tensor, "N",
             "Ranks that split each layer; what is left of -n are data ranks");
  command
      .add_flag("--sequence-parallel", settings.sequence_parallel,
                "Tensor ranks also split the tokens between layers")
      ->group(layout.heading);
  layout.add("--precision", settings.precision, "DTYPE",
             "What to compute in: fp32, bf16, fp16 (bf16 on GPUs that have it, else fp32)");
  command
      .add_flag_function(
          "--tf32", [&settings](std::int64_t count) { settings.tf32 = count > 0; },
          "Compute in fp32, but let a GPU multiply matrices in TF32")
      ->group(layout.heading);
  command.add_flag("--recompute", settings.recompute, "Keep only each block's inputs for backward")
      ->group(layout.heading);
  command.add_flag("--offload", settings.offload, "Keep the optimizer, and its step, on the host")
      ->group(layout.heading);
  layout.add("--device", settings.device, "KIND", "What to compute on");
  layout.add("--peak-tflops", settings.peak_tflops, "X",
             "The most that one device can compute, for `mfu` (from the GPU's name)");

  const Group optimizer{command, "Optimizer"};
  optimizer.add("--optimizer", settings.optimizer, "NAME",
                "The update rule; muon leaves all but the layers' matrices to AdamW");
  optimizer.add("--lr", settings.lr, "X", "The learning rate after the warm-up");
  optimizer.add("--min-lr", settings.min_lr, "X", "The rate at the last step of a decay");
  optimizer.add("--warmup", settings.warmup, "N", "Steps over which the rate rises to --lr");
  optimizer.add("--lr-schedule", settings.lr_schedule, "NAME", "The decay");
  optimizer.add("--beta1", settings.beta1, "X", "AdamW's decay of its mean");
  optimizer.add("--beta2", settings.beta2, "X", "AdamW's decay of its mean square");
  optimizer.add("--momentum", settings.momentum, "X", "SGD's, or Muon's in place of 0.95");
  optimizer.add("--weight-decay", settings.weight_decay, "X", "Not applied to biases or norms");
  optimizer.add("--clip", settings.clip, "X", "The greatest gradient norm; 0 does not clip");

  const Group results{command, "Results"};
  results.add("--out", settings.out, "DIR", "The run's folder, for metrics, logs and the model");
  results.add("--save-dtype", settings.save_dtype, "DTYPE", "Of the saved model");
  results.add("--eval-every", settings.eval_every, "N", "Also evaluate every N steps");
  results.add("--generate", settings.generate, "N", "End by printing N bytes of the model's text");
  results.add("--prompt", settings.prompt, "TEXT", "What that text starts with");
  results.add("--temperature", settings.temperature, "X",
              "How freely that text is drawn; 0 takes the likeliest byte");

  const Group watching{command, "Watching"};
  watching.add("--histogram-every", settings.histogram_every, "N",
               "Steps between TensorBoard's histograms; 0 is never (--steps / 20, at least 100)");
  command.add_flag("--trace", settings.trace, "Write trace.json, a timeline for Perfetto")
      ->group(watching.heading);
  watching.add("--trace-steps", settings.trace_steps, "N", "How many steps it covers");

  const Group saving{command, "Checkpoints"};
  saving.add("--checkpoint-every", settings.checkpoint_every, "N|TIME",
             "Steps, or a time; `never` leaves out the one at the last step too (20m)");
  saving.add("--keep", settings.keep, "K", "How many of the newest to keep");
  command
      .add_flag("--resume", settings.resume,
                "Go on from the newest whole one in --out, on any layout, with its settings")
      ->group(saving.heading);
  command
      .add_flag("--change-inputs", settings.change_inputs,
                "Let --resume go on with other data, or another model's config and tokenizer")
      ->group(saving.heading);
  saving.add("--stop-at", settings.stop_at, "N", "Save and stop after step N");
  saving.add("--time-limit", settings.time_limit, "TIME",
             "Save and stop within this time, such as 4h (the end of the Slurm allocation)");
}

void borrow_train_flags(CLI::App& command, TrainSettings& settings,
                        const std::set<std::string>& kept) {
  add_train_flags(command, settings);
  for (CLI::Option* option : command.get_options()) {
    option->required(false);
    const std::string name = option->get_name();
    if (name != "--help" && !kept.contains(name)) command.remove_option(option);
  }
}

CLI::Option* add_count_flag(CLI::App& command, const std::string& flag, std::int64_t& value,
                            std::int64_t most, const std::string& help) {
  const auto store = [flag, &value, most](const std::string& text) {
    parse(flag, text, value);
    if (value < 1 || value > most) {
      throw UsageError(fmt::format("{} is {}: it must be 1 to {}", flag, value, most));
    }
  };
  return command.add_option_function<std::string>(flag, store, help)->type_name("N")->take_last();
}

}  // namespace stretto::detail::inline apps
