#include "stretto/training/run/record.hpp"

#include <cerrno>
#include <charconv>
#include <chrono>
#include <system_error>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/training/checkpoints/folder.hpp"
#include "stretto/training/formats/json.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

/// Of both files. It changes when a reader of the old format would misread the new.
constexpr int format_version = 1;

fs::path created(const fs::path& folder) {
  make_folder(folder);
  return folder;
}

constexpr std::string_view metrics_opening = R"({"step": )";

// A kill may have left half a line at the end.
std::size_t bytes_up_to(std::string_view metrics, std::int64_t done) {
  std::size_t kept = 0;
  for (std::size_t end = 0; (end = metrics.find('\n', kept)) != metrics.npos; kept = end + 1) {
    const std::string_view line = metrics.substr(kept, end - kept);
    std::int64_t step = 0;
    if (line.starts_with(metrics_opening))
      std::from_chars(line.data() + metrics_opening.size(), line.data() + line.size(), step);
    if (step > done) break;
  }
  return kept;
}

}  // namespace

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void check_run_folder(const fs::path& folder, bool resumes) {
  for (const char* name : {"metrics.jsonl", "events.jsonl", "model", "checkpoints", "tensorboard",
                           "scalars.json", "trace.json"}) {
    if (resumes || !is_taken(folder / name)) continue;
    refuse(folder,
           fmt::format("already holds a run (it has {}); pass --resume, or choose another --out",
                       name));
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
  expect_unclaimed(checkpoints_folder(folder));
  if (is_taken(model_folder(folder)) && list_checkpoints(checkpoints_folder(folder)).empty()) {
    refuse(folder, "holds a finished model and no checkpoint to resume from; choose another --out");
  }
}

RunRecord::RunRecord(const fs::path& folder, std::int64_t done)
    : events_(events_file(created(folder))), metrics_(folder / "metrics.jsonl") {
  metrics_.cut_to(bytes_up_to(MappedFile(folder / "metrics.jsonl").bytes(), done));
}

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
  if (metrics.peak_gpu_bytes > 0)
    line += fmt::format(R"(, "peak_gpu_bytes": {})", metrics.peak_gpu_bytes);
  if (metrics.mfu) line += R"(, "mfu": )" + json_number(*metrics.mfu);
  if (metrics.skipped) line += R"(, "skipped": true)";
  if (metrics.val_loss) line += R"(, "val_loss": )" + json_number(*metrics.val_loss);
  metrics_.write(line + "}\n");
}

void RunRecord::restored(std::int64_t step, std::string_view source) {
  event("restore", fmt::format(R"("step": {}, "from": {})", step, json_string(source)));
}

void RunRecord::warned(std::int64_t step, std::string_view warning) {
  event("warning", fmt::format(R"("step": {}, "text": {})", step, json_string(warning)));
}

void RunRecord::saved(std::int64_t step, std::string_view path) {
  event("save", fmt::format(R"("step": {}, "path": {})", step, json_string(path)));
}

void RunRecord::ended(std::int64_t step) {
  metrics_.sync();
  event("end", fmt::format(R"("step": {})", step));
  events_.sync();
}

void RunRecord::event(std::string_view kind, std::string_view members) {
  events_.write(fmt::format(R"({{"event": "{}", "time": {:.3f}, {}}})"
                            "\n",
                            kind, unix_time(), members));
}

}  // namespace stretto::detail
