// `stretto export`: a checkpoint's weights as a Hugging Face folder or one safetensors file.
#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "apps/cli/commands.hpp"
#include "apps/models/model_folder.hpp"
#include "apps/models/source.hpp"
#include "apps/settings/pins.hpp"
#include "apps/settings/saved_names.hpp"
#include "apps/settings/settings.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/training/checkpoints/format/names.hpp"
#include "stretto/training/checkpoints/format/stored_checkpoint.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

struct Flags {
  std::string checkpoint;
  std::string out;
  std::string engine;
  std::string dtype = "fp32";
};

WeightSource weights_in(const StoredCheckpoint& checkpoint, const Flags& flags) {
  const std::string prefix = engine_prefix(flags.engine) + "model/";
  WeightSource weights{.read = [&checkpoint, prefix](TensorLayout layout) {
    layout.name.insert(0, prefix);
    return checkpoint.read(layout);
  }};
  for (TensorLayout& layout : checkpoint.contents().tensors()) {
    if (layout.name.starts_with(prefix))
      weights.layouts.emplace_back(std::move(layout)).name.erase(0, prefix.size());
  }
  if (weights.layouts.empty())
    refuse(checkpoint.path(), fmt::format("has no engine {:?}; see stretto inspect", flags.engine));
  for (const auto& [word, precision] : words_for(Precision{})) {
    if (word == flags.dtype) weights.precision = precision;
  }
  return weights;
}

std::optional<std::string> text_in(const StoredCheckpoint& checkpoint, const char* name) {
  const TensorLayout* layout = checkpoint.contents().find(shared_name(name));
  return layout ? std::optional(checkpoint.read(*layout)) : std::nullopt;
}

void write_folder(const StoredCheckpoint& checkpoint, const WeightSource& weights,
                  const fs::path& out) {
  const auto config = text_in(checkpoint, saved_config_name);
  if (!config)
    refuse(checkpoint.path(),
           "is not from `stretto train`, so it has no config: export it to a .safetensors file");
  Pins pins;
  if (const auto pinned = text_in(checkpoint, saved_inputs_name)) {
    parse_pins(*pinned, checkpoint.path(), pins);
  } else if (const auto source = text_in(checkpoint, saved_source_name); source > "") {
    if (!is_taken(*source))
      warn(shown(*source) + " is not here, so no tokenizer is copied from it");
    pins.model.sidecars = sidecars_in(*source);
  }
  write_model_folder(out, weights, JsonObject::parse(*config, checkpoint.path()),
                     pins.model.sidecars);
}

int export_weights(const Flags& flags) {
  fs::path out = fs::absolute(flags.out.empty() ? "." : flags.out).lexically_normal();
  if (!out.has_filename()) out = out.parent_path();
  if (is_taken(out)) refuse(flags.out, "is there already; choose another name");
  const StoredCheckpoint checkpoint(flags.checkpoint);
  const WeightSource weights = weights_in(checkpoint, flags);
  fs::create_directories(out.parent_path());
  out.extension() == ".safetensors" ? write_weights(out, weights)
                                    : write_folder(checkpoint, weights, out);
  fmt::print("wrote the {} tensors of step {} to {}\n", weights.layouts.size(),
             checkpoint.manifest().step, shown(flags.out));
  return 0;
}

}  // namespace

Action define_export(CLI::App& command) {
  auto flags = std::make_shared<Flags>();
  command
      .add_option("CHECKPOINT", flags->checkpoint, "A checkpoint, or a run's folder for its newest")
      ->required()
      ->type_name("");
  command
      .add_option("OUT,--out", flags->out,
                  "A new Hugging Face folder, or a new file that ends in .safetensors")
      ->type_name("");
  command.add_option("--save-dtype", flags->dtype, "What to round fp32 tensors to (fp32)")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}))
      ->type_name("");
  command.add_option("--engine", flags->engine, "One that was added under this name (the first)")
      ->type_name("NAME");
  command.footer("Example: stretto export run/checkpoints/step-500 my-model");
  command.usage("stretto export [OPTIONS] CHECKPOINT OUT");
  return [flags, &command] {
    if (command.count("--out") == 0) {
      throw UsageError("name where to write the weights: stretto export CHECKPOINT OUT");
    }
    return export_weights(*flags);
  };
}

}  // namespace stretto::detail::inline apps
