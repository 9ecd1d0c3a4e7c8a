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
  bool skipped = false;
  std::optional<double> val_loss;
};

/// Throws a UsageError if a new run could not write there, or the folder holds one already.
void check_run_folder(const std::filesystem::path& folder);

inline std::filesystem::path model_folder(const std::filesystem::path& run) {
  return run / "model";
}
inline std::filesystem::path logs_folder(const std::filesystem::path& run) { return run / "logs"; }

/// metrics.jsonl and events.jsonl. One rank keeps it.
class RunRecord {
 public:
  /// Creates the folder if need be. Of two runs that start in one folder at once, one throws.
  explicit RunRecord(const std::filesystem::path& folder);

  void started(const TrainSettings& settings, int ranks, std::int64_t parameters);
  void stepped(const StepMetrics& metrics);
  void saved_model(std::int64_t step);
  void ended(std::int64_t step);

 private:
  void event(std::string_view kind, std::string_view members);

  NewFile events_;
  NewFile metrics_;
};

}  // namespace stretto::detail
