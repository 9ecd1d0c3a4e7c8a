# Link this instead of CLI11::CLI11, which would compile all of CLI11 into every file.
add_library(stretto_cli11 STATIC cli/cli11.cpp)
target_link_libraries(stretto_cli11 PUBLIC CLI11::CLI11)
target_compile_definitions(stretto_cli11 PUBLIC CLI11_COMPILE)
target_compile_options(stretto_cli11 PRIVATE -O0)

stretto_library(apps_plain
  SOURCES
    cli/become_rank.cpp cli/config_file.cpp cli/launch_flags.cpp cli/nearest.cpp
    doctor/diagnosis.cpp doctor/doctor.cpp doctor/facts.cpp doctor/findings.cpp
    doctor/probe_host.cpp doctor/probe_jobs.cpp doctor/probe_links.cpp
    launcher/agent_process.cpp launcher/detached_job.cpp launcher/hostfile_watcher.cpp
    launcher/host_flags.cpp launcher/job_search.cpp launcher/launcher.cpp
    models/config_keys.cpp models/gpt2_config.cpp models/hub_cache.cpp models/llama_config.cpp
    models/model_folder.cpp models/outline.cpp models/presets.cpp models/source.cpp
    models/weights.cpp
    plan/chart.cpp plan/memory.cpp plan/model_parts.cpp plan/plan.cpp
    plan/plan_flags.cpp plan/report.cpp plan/schedule_stats.cpp plan/search.cpp plan/traffic.cpp
    run/jobs.cpp run/run.cpp
    settings/changes.cpp settings/demo_text.cpp settings/inputs.cpp settings/layouts.cpp
    settings/pins.cpp settings/quantity.cpp settings/record.cpp settings/settings.cpp
    settings/settings_file.cpp settings/train_flags.cpp
    tools/export.cpp tools/inspect.cpp tools/tokenize.cpp
    train/defaults.cpp train/divergence.cpp train/eval.cpp train/progress.cpp train/summaries.cpp
    train/time_breakdown.cpp train/train.cpp
  LINK stretto_training_plain)
target_link_libraries(stretto_apps_plain PRIVATE stretto_cli11 tomlplusplus::tomlplusplus)

# Gives the sources a file's text as a string literal, in NAME.inc.
function(embed_text file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  cmake_path(GET file STEM name)
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"text(@text@)text\"\n" @ONLY)
endfunction()
embed_text(settings/demo_text.txt)
embed_text(tools/tokenize_text.py)
target_include_directories(stretto_apps_plain PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

stretto_library(apps TORCH
  SOURCES
    models/fused.cpp models/gpt2.cpp models/language_model.cpp models/llama.cpp models/parts.cpp
    models/rotary.cpp models/save.cpp
    train/engine_setup.cpp train/evaluator.cpp train/trainer.cpp train/trainer_state.cpp
    train/utilisation.cpp train/run_logger.cpp
  LINK stretto_apps_plain stretto_training)
# Its loops are marked for vectorising. Where a sanitizer's checks prevent that, they stay plain.
set_source_files_properties(models/fused.cpp PROPERTIES
  COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math;$<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>"
  SKIP_PRECOMPILE_HEADERS ON)

stretto_program(stretto SOURCES main.cpp LINK stretto_apps_plain stretto_cli11)
target_compile_definitions(stretto PRIVATE STRETTO_VERSION="${PROJECT_VERSION}")
stretto_program(stretto-rank TORCH SOURCES rank_main.cpp LINK stretto_apps)
stretto_program(stretto-probe SOURCES doctor/probe_main.cpp LINK stretto_apps_plain)
