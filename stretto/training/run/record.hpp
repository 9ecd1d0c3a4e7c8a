// What a run writes about itself in its folder. Every line is one JSON object, written whole as
// it happens, so the files can be followed while the run goes on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "stretto/training/formats/files.hpp"
#include "stretto/training/run/settings.hpp"

namespace stretto::detail {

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

double unix_time();

/// Throws a UsageError if a run could not write there, another job does, or the folder holds a run
/// that is not to be resumed.
void check_run_folder(const std::filesystem::path& folder, bool resumes);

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
class RunRecord {
 public:
  /// Drops the metrics of all steps after `done`, which are about to be taken again.
  RunRecord(const std::filesystem::path& folder, std::int64_t done);

  void started(const TrainSettings& settings, int ranks, std::int64_t parameters);
  void restored(std::int64_t step, std::string_view source);
  void warned(std::int64_t step, std::string_view warning);
  void stepped(const StepMetrics& metrics);
  /// `path` is within the run's folder.
  void saved(std::int64_t step, std::string_view path);
  /// Call it before a checkpoint, so that no power cut leaves that ahead of the metrics.
  void sync() { metrics_.sync(); }
  void ended(std::int64_t step);

 private:
  void event(std::string_view kind, std::string_view members);

  LogFile events_;
  LogFile metrics_;
};

}  // namespace stretto::detail
