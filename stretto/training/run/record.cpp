#include "stretto/training/run/record.hpp"

#include <cerrno>
#include <chrono>
#include <system_error>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/training/formats/json.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

/// Of both files. It changes when a reader of the old format would misread the new.
constexpr int format_version = 1;

fs::path created(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse(folder, "cannot be created: " + error.message());
  return folder;
}

}  // namespace

void check_run_folder(const fs::path& folder) {
  for (const char* name : {"metrics.jsonl", "events.jsonl", "model", "checkpoints"}) {
    if (is_taken(folder / name)) {
      refuse(folder, fmt::format("already holds a run (it has {}); choose another --out, or remove "
                                 "that one",
                                 name));
    }
  }
  fs::path existing = fs::absolute(folder);
  while (!is_taken(existing)) existing = existing.parent_path();
  std::error_code ignored;
  if (!fs::is_directory(existing, ignored)) {
    refuse(folder,
           fmt::format("cannot be the run's folder: {} is not a folder", shown(existing.native())));
  }
  if (::access(existing.c_str(), W_OK | X_OK) != 0) {
    refuse(folder, "cannot be written: " + std::generic_category().message(errno));
  }
}

RunRecord::RunRecord(const fs::path& folder)
    : events_(created(folder) / "events.jsonl"), metrics_(folder / "metrics.jsonl") {}

void RunRecord::started(const TrainSettings& settings, int ranks, std::int64_t parameters) {
  event("start",
        fmt::format(R"("format_version": {}, "ranks": {}, "parameters": {}, "settings": {})",
                    format_version, ranks, parameters, settings_json(settings)));
}

void RunRecord::stepped(const StepMetrics& metrics) {
  std::string line =
      fmt::format(R"({{"step": {}, "loss": {}, "grad_norm": {}, "lr": {}, "step_seconds": {}, )"
                  R"("comm_wait_seconds": {}, "peak_rss_bytes": {})",
                  metrics.step, json_number(metrics.loss), json_number(metrics.grad_norm),
                  json_number(metrics.lr), json_number(metrics.step_seconds),
                  json_number(metrics.comm_wait_seconds), metrics.peak_rss_bytes);
  if (metrics.skipped) line += R"(, "skipped": true)";
  if (metrics.val_loss) line += R"(, "val_loss": )" + json_number(*metrics.val_loss);
  metrics_.write(line + "}\n");
}

void RunRecord::saved_model(std::int64_t step) {
  event("save", fmt::format(R"("step": {}, "path": "model")", step));
}

void RunRecord::ended(std::int64_t step) {
  metrics_.sync();
  event("end", fmt::format(R"("step": {})", step));
  events_.sync();
}

void RunRecord::event(std::string_view kind, std::string_view members) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  events_.write(fmt::format(R"({{"event": "{}", "time": {:.3f}, {}}})"
                            "\n",
                            kind, now.count(), members));
}

}  // namespace stretto::detail
