// What a run writes about itself in its folder. Every line is one JSON object, written whole as
// it happens, so the files can be followed while the run goes on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "apps/settings/settings.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {

struct StepMetrics {
  std::int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  double step_seconds = 0;
  double comm_wait_seconds = 0;
  std::int64_t peak_rss_bytes = 0;
  /// 0 on the CPU.
  std::int64_t peak_gpu_bytes = 0;
  std::optional<double> mfu;
  bool skipped = false;
  std::optional<double> val_loss;
};

/// Throws a UsageError if a run could not write there, another job does, or the folder holds a run
/// that is not to be resumed.
void check_run_folder(const std::filesystem::path& folder, bool resumes);

/// What a run's events say of its earlier starts.
struct RunHistory {
  bool has_started = false;
  std::optional<std::int64_t> saved_step;
  /// That of the weights in model/, unless the run has since gone back before it.
  std::optional<std::int64_t> exported_step;
};

RunHistory read_history(const std::filesystem::path& folder);
/// Whether this host has any sign of a save.
bool has_saved(const std::filesystem::path& folder);
/// For a run that has found nothing to go on from. Throws a UsageError if starting at step 1 would
/// lose what is there.
void check_fresh_start(const std::filesystem::path& folder);

inline std::filesystem::path model_folder(const std::filesystem::path& run) {
  return run / "model";
}
inline std::filesystem::path logs_folder(const std::filesystem::path& run) { return run / "logs"; }
inline std::filesystem::path checkpoints_folder(const std::filesystem::path& run) {
  return run / "checkpoints";
}
inline std::filesystem::path events_file(const std::filesystem::path& run) {
  return run / "events.jsonl";
}
inline std::filesystem::path tensorboard_folder(const std::filesystem::path& run) {
  return run / "tensorboard";
}
inline std::filesystem::path scalars_file(const std::filesystem::path& run) {
  return run / "scalars.json";
}
inline std::filesystem::path trace_file(const std::filesystem::path& run) {
  return run / "trace.json";
}

/// metrics.jsonl and events.jsonl. One rank keeps it, and the launcher adds events of its own.
/// Lines that the disk does not take wait in memory, and never stop the run.
class RunRecord {
 public:
  /// Drops the metrics of all steps after `done`, which are about to be taken again.
  RunRecord(const std::filesystem::path& folder, std::int64_t done);

  void started(const TrainSettings& settings, int ranks, std::int64_t parameters);
  void restored(std::int64_t step, std::string_view source);
  void warned(std::int64_t step, std::string_view warning);
  /// What automatic sharding has chosen.
  void chose(std::string_view line);
  void stepped(const StepMetrics& metrics);
  /// `path` is within the run's folder.
  void saved(std::int64_t step, std::string_view path);
  /// Call it before a checkpoint, so that no power cut leaves that ahead of the metrics.
  void sync();
  /// The saves after `last_good` have been set aside.
  void diverged(std::int64_t last_good);
  void suspected(std::int64_t last_good);
  void ended(std::int64_t step);

 private:
  struct Lines {
    explicit Lines(const std::filesystem::path& path) : file(path) {}
    void add(std::string_view line);
    void sync();

    LogFile file;
    std::string backlog;
    bool has_warned = false;
  };

  void event(std::string_view kind, const Json& fields);

  Lines events_;
  Lines metrics_;
};

}  // namespace stretto::detail::inline apps
