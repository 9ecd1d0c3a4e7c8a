# All that the command checks before it launches. It links no LibTorch.
stretto_library(training_inputs
  SOURCES
    data/demo_text.cpp data/samples.cpp
    formats/files.cpp formats/json.cpp formats/npy.cpp formats/safetensors.cpp
    models/config_keys.cpp models/gpt2_config.cpp models/llama_config.cpp models/outline.cpp
    models/presets.cpp models/source.cpp models/weights.cpp
    run/inputs.cpp run/layouts.cpp run/progress.cpp run/record.cpp run/settings.cpp
  LINK stretto_plans)
target_link_libraries(stretto_training_inputs PRIVATE nlohmann_json::nlohmann_json)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS data/demo_text.txt)
file(READ data/demo_text.txt demo_text)
file(CONFIGURE OUTPUT demo_text.inc CONTENT "R\"text(@demo_text@)text\"\n" @ONLY)
target_include_directories(stretto_training_inputs PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# What `stretto plan` works out. It links no LibTorch either.
stretto_library(planner
  SOURCES
    plan/chart.cpp plan/flow.cpp plan/memory.cpp plan/portions.cpp plan/report.cpp plan/search.cpp
    plan/traffic.cpp
  LINK stretto_training_inputs)

stretto_library(training TORCH
  SOURCES
    data/batches.cpp data/epoch_order.cpp data/prefetcher.cpp data/sampler.cpp
    data/token_batches.cpp
    models/gpt2.cpp models/language_model.cpp models/llama.cpp models/parts.cpp
    models/rotary.cpp models/save.cpp run/trainer.cpp
  LINK stretto_training_inputs stretto_strategies)
