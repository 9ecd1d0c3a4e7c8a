#include "apps/settings/settings_file.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "apps/settings/record.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/support/json_text.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

constexpr const char* file_name = "settings.toml";
/// It tells Stretto's file from a user's, so it must stay as it is.
constexpr std::string_view heading = "# Written by stretto train, for --config. Version 1.";

/// These belong to one call, and would keep the file from starting or finishing a run.
bool is_passing(std::string_view name) {
  return name == "resume" || name == "change_inputs" || name == "stop_at" || name == "start_time" ||
         name == "data_samples";
}

// A JSON value that is no object is valid TOML, but for one character that JSON leaves unescaped.
std::string as_toml(const Json& value) {
  std::string toml;
  for (const char letter : json_line(value))
    toml += letter == '\x7f' ? "\\u007f" : std::string(1, letter);
  return toml;
}

}  // namespace

std::optional<fs::path> find_settings_file(const fs::path& run) {
  const fs::path file = run / file_name;
  const bool is_ours = is_taken(file) && MappedFile(file).bytes().find(heading) != heading.npos;
  return is_ours ? std::optional(file) : std::nullopt;
}

void check_settings_file(const fs::path& run) {
  const fs::path file = run / file_name;
  if (is_taken(file) && !find_settings_file(run)) {
    refuse(file, "the run would write its own settings over it; rename it, or change --out");
  }
}

void check_not_moved(const fs::path& config, const fs::path& out) {
  const fs::path folder = fs::absolute(config).parent_path();
  std::error_code ignored;
  if (config.filename() != file_name || !is_taken(events_file(folder)) ||
      fs::equivalent(folder, out, ignored)) {
    return;
  }
  throw UsageError(
      fmt::format("this run was copied or moved from {}; give --out", shown(out.native())));
}

void save_settings_file(const TrainSettings& settings, int ranks) {
  if (!settings.out) return;
  std::string text = fmt::format("{}\nranks = {}\n", heading, ranks);
  const Json values = settings_values(settings);
  for (const auto& [name, value] : values.items()) {
    if (!is_passing(name) && !value.empty()) text += fmt::format("{} = {}\n", name, as_toml(value));
  }
  try {
    replace_file(fs::path(*settings.out) / file_name, text);
  } catch (const UsageError& error) {
    warn(error.what());
  }
}

}  // namespace stretto::detail::inline apps
