// What `stretto train` adds to a checkpoint, so that `stretto export` can make a model's folder.
#pragma once

namespace stretto::detail::inline apps {

/// The text of config.json.
constexpr const char* saved_config_name = "model_config";
/// The folder that the run's model came from, if any.
constexpr const char* saved_source_name = "model_source";
/// The run's pins, with the tokenizer's files. Older checkpoints have none.
constexpr const char* saved_inputs_name = "inputs";

}  // namespace stretto::detail::inline apps
