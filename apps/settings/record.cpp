#include "apps/settings/record.hpp"

#include <cerrno>
#include <charconv>
#include <chrono>
#include <fstream>
#include <system_error>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "stretto/launch/console/events.hpp"
#include "stretto/runtime/support/json_text.hpp"
#include "stretto/training/checkpoints/format/folder.hpp"
#include "stretto/training/checkpoints/format/rescue.hpp"
#include "stretto/training/formats/json.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

/// Of both files. It changes when a reader of the old format would misread the new.
constexpr int format_version = 1;
/// The metrics of some 300,000 steps.
constexpr std::size_t max_backlog_bytes = std::size_t{64} << 20;

fs::path created(const fs::path& folder) {
  create_folder_or_refuse(folder);
  return folder;
}

bool has_checkpoints(const fs::path& run) {
  const fs::path folder = checkpoints_folder(run);
  std::error_code ignored;
  return fs::is_directory(folder, ignored) &&
         !(list_checkpoints(folder).empty() && list_rescued(folder).empty());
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
  expect_unlocked(checkpoints_folder(folder));
  if (is_taken(model_folder(folder)) && !has_checkpoints(folder)) {
    refuse(folder, "holds a finished model and no checkpoint to resume from; choose another --out");
  }
}

RunHistory read_history(const fs::path& folder) {
  RunHistory history;
  std::vector<std::int64_t> saves;
  std::ifstream events(events_file(folder));
  for (std::string line; std::getline(events, line);) {
    try {
      const JsonObject event = JsonObject::parse(line, "");
      const auto kind = event.string("event");
      const auto step = event.integer("step");
      if (kind == "start") history.has_started = true;
      if (kind == "save" && step) saves.push_back(*step);
      if (kind == "diverge" || kind == "suspect")
        std::erase_if(saves, [&](std::int64_t saved) { return saved > step; });
      if (kind == "save" && event.string("path") == "model") history.exported_step = step;
      if (kind == "restore" && step < history.exported_step) history.exported_step.reset();
    } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): a kill may leave half a line.
    }
  }
  if (!saves.empty()) history.saved_step = saves.back();
  return history;
}

bool has_saved(const fs::path& folder) {
  return has_checkpoints(folder) || read_history(folder).saved_step;
}

void check_fresh_start(const fs::path& folder) {
  const RunHistory history = read_history(folder);
  if (history.saved_step) {
    refuse(folder, fmt::format("its run has saved step {}, and has no checkpoint now; bring back "
                               "checkpoints/, or choose another --out",
                               *history.saved_step));
  }
  for (const char* name : {"metrics.jsonl", "scalars.json", "trace.json"}) {
    std::error_code missing;
    const bool has_content = fs::file_size(folder / name, missing) > 0 && !missing;
    if (has_content && !history.has_started)
      refuse(folder / name, "is from no run that can be resumed; choose another --out");
  }
}

void RunRecord::Lines::add(std::string_view line) {
  if (backlog.size() < max_backlog_bytes) backlog += line;
  try {
    file.append(backlog);
    backlog.clear();
  } catch (const FileError& error) {
    if (!std::exchange(has_warned, true))
      warn(fmt::format("{}; its lines wait in memory, and training goes on", error.what()));
  }
}

void RunRecord::Lines::sync() {
  add("");
  try {
    file.sync();
  } catch (const FileError& error) {
    if (!std::exchange(has_warned, true)) warn(error.what());
  }
}

void RunRecord::sync() { metrics_.sync(); }

RunRecord::RunRecord(const fs::path& folder, std::int64_t done)
    : events_(events_file(created(folder))), metrics_(folder / "metrics.jsonl") {
  metrics_.file.cut_to(bytes_up_to(MappedFile(folder / "metrics.jsonl").bytes(), done));
}

void RunRecord::started(const TrainSettings& settings, int ranks, std::int64_t parameters) {
  event("start", {{"format_version", format_version},
                  {"ranks", ranks},
                  {"parameters", parameters},
                  {"settings", settings_values(settings)}});
}

void RunRecord::stepped(const StepMetrics& metrics) {
  Json line{{"step", metrics.step},
            {"loss", metrics.loss},
            {"grad_norm", metrics.grad_norm},
            {"lr", metrics.lr},
            {"step_seconds", metrics.step_seconds},
            {"comm_wait_seconds", metrics.comm_wait_seconds},
            {"peak_rss_bytes", metrics.peak_rss_bytes}};
  if (metrics.peak_gpu_bytes > 0) line["peak_gpu_bytes"] = metrics.peak_gpu_bytes;
  if (metrics.mfu) line["mfu"] = *metrics.mfu;
  if (metrics.skipped) line["skipped"] = true;
  if (metrics.val_loss) line["val_loss"] = *metrics.val_loss;
  metrics_.add(json_line(line) + '\n');
}

void RunRecord::restored(std::int64_t step, std::string_view source) {
  event("restore", {{"step", step}, {"from", source}});
}

void RunRecord::warned(std::int64_t step, std::string_view warning) {
  event("warning", {{"step", step}, {"text", warning}});
}

void RunRecord::chose(std::string_view line) { event("sharding", {{"text", line}}); }

void RunRecord::saved(std::int64_t step, std::string_view path) {
  event("save", {{"step", step}, {"path", path}});
}

void RunRecord::diverged(std::int64_t last_good) { event("diverge", {{"step", last_good}}); }
void RunRecord::suspected(std::int64_t last_good) { event("suspect", {{"step", last_good}}); }

void RunRecord::ended(std::int64_t step) {
  metrics_.sync();
  event("end", {{"step", step}});
  events_.sync();
  if (!metrics_.backlog.empty()) warn("the last lines of metrics.jsonl could not be written");
}

void RunRecord::event(std::string_view kind, const Json& fields) {
  events_.add(make_event(kind, fields).line);
}

}  // namespace stretto::detail::inline apps
