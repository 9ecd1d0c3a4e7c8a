# All that the command checks before it launches. It links no LibTorch.
stretto_library(training_inputs
  SOURCES
    checkpoints/contents.cpp checkpoints/manifest.cpp checkpoints/shard.cpp checkpoints/folder.cpp
    checkpoints/stop_signals.cpp checkpoints/stored_checkpoint.cpp checkpoints/timing.cpp
    checkpoints/rescue.cpp checkpoints/trend.cpp
    data/jsonl.cpp data/pinned_file.cpp run/divergence.cpp run/pins.cpp
    data/data_files.cpp data/demo_text.cpp data/samples.cpp data/tokens.cpp
    formats/files.cpp formats/json.cpp formats/llm_c.cpp formats/npy.cpp formats/safetensors.cpp
    models/config_keys.cpp models/gpt2_config.cpp models/llama_config.cpp models/outline.cpp
    models/hub_cache.cpp models/model_folder.cpp models/presets.cpp models/source.cpp
    models/weights.cpp run/changes.cpp run/settings_file.cpp
    run/inputs.cpp run/layouts.cpp run/progress.cpp run/record.cpp run/settings.cpp
    formats/protobuf.cpp formats/tfevents.cpp run/ledger.cpp
    watching/event_folder.cpp watching/trace_file.cpp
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
    plan/traffic.cpp run/defaults.cpp run/summaries.cpp
  LINK stretto_training_inputs)

stretto_library(training TORCH
  SOURCES
    checkpoints/background_save.cpp checkpoints/checkpointer.cpp checkpoints/disk_store.cpp
    checkpoints/image.cpp checkpoints/loading.cpp checkpoints/memory_store.cpp
    checkpoints/peers.cpp checkpoints/saved_state.cpp checkpoints/stores.cpp
    data/batches.cpp data/epoch_order.cpp data/prefetcher.cpp data/sampler.cpp
    data/sample_order.cpp data/token_batches.cpp formats/dtypes.cpp run/evaluator.cpp
    models/gpt2.cpp models/language_model.cpp models/llama.cpp models/parts.cpp
    models/rotary.cpp models/save.cpp run/carried.cpp run/engine_setup.cpp run/trainer.cpp
    run/utilisation.cpp run/watcher.cpp watching/summary_writer.cpp watching/trace.cpp
  LINK stretto_planner stretto_strategies)
