#include "stretto/training/metrics/event_folder.hpp"

#include <algorithm>
#include <charconv>
#include <climits>
#include <cmath>
#include <ranges>
#include <set>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/support/json_text.hpp"
#include "stretto/runtime/types.hpp"
#include "stretto/training/formats/tfevents.hpp"

namespace stretto::detail::inline training {
namespace {

namespace fs = std::filesystem;

constexpr int json_version = 1;
constexpr std::string_view file_prefix = "events.out.tfevents.";
constexpr std::string_view file_suffix = ".stretto";

/// Stretto's own, by the number in their names. TensorBoard reads them in that order.
std::map<std::int64_t, fs::path> event_files(const fs::path& folder) {
  std::map<std::int64_t, fs::path> files;
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder, ignored)) {
    const std::string name = path.filename();
    if (!name.starts_with(file_prefix) || !name.ends_with(file_suffix)) continue;
    std::int64_t number = 0;
    std::from_chars(name.data() + file_prefix.size(), name.data() + name.size(), number);
    files.emplace(number, path);
  }
  return files;
}

// Two starts may fall in one second, and the next host's clock may be behind.
fs::path next_file(const fs::path& folder) {
  const auto earlier = event_files(folder);
  const auto now = static_cast<std::int64_t>(unix_time());
  const std::int64_t number = earlier.empty() ? now : std::max(now, earlier.rbegin()->first + 1);
  return folder / fmt::format("{}{:010}{}", file_prefix, number, file_suffix);
}

/// Those that have events. The empty name stands for the folder itself.
std::set<std::string> curves_in(const fs::path& folder) {
  std::set<std::string> curves{""};
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (!event_files(path).empty()) curves.insert(path.filename());
  }
  return curves;
}

struct Point {
  tfevents::Moment moment;
  float value = 0;
};

std::map<std::string, std::vector<Point>> scalars_in(const fs::path& folder) {
  std::map<std::string, std::vector<Point>> by_tag;
  const auto drop_from = [&](std::int64_t step) {
    for (std::vector<Point>& points : by_tag | std::views::values) {
      std::erase_if(points, [&](const Point& point) { return point.moment.step >= step; });
    }
  };
  const auto keep = [&](tfevents::Moment moment, std::string_view tag, float value) {
    by_tag[std::string(tag)].push_back({moment, value});
  };
  for (const auto& [number, path] : event_files(folder)) {
    tfevents::read(MappedFile(path).bytes(), {drop_from, keep});
  }
  return by_tag;
}

Json series_json(const std::string& tag, const std::string& curve,
                 const std::vector<Point>& points) {
  Json series{{"tag", tag}, {"curve", curve.empty() ? Json() : Json(curve)}};
  for (const auto& [moment, value] : points) {
    series["steps"].push_back(moment.step);
    series["values"].push_back(value);
    series["times"].push_back(std::round(moment.time * 1000) / 1000);
  }
  return series;
}

}  // namespace

EventFolder::EventFolder(fs::path folder, std::int64_t first_step)
    : folder_(std::move(folder)), first_step_(first_step) {
  create_folder_or_refuse(folder_);
  try {
    // A curve may get no more points, and must still lose those that no longer count.
    for (const std::string& curve : curves_in(folder_)) file_of(curve);
  } catch (const FileError& error) {
    if (!error.is_disk_full()) throw UsageError(error.what());
    give_up(error);
  } catch (const std::runtime_error& error) {
    throw UsageError(error.what());
  }
}

void EventFolder::add(std::string_view records) { write("", records); }

void EventFolder::add_to_curve(const std::string& curve, std::string_view records) {
  if (curve.empty() || curve == "." || curve == ".." || curve.size() > NAME_MAX ||
      curve.find('/') != curve.npos || curve.find('\0') != curve.npos) {
    throw UsageError(fmt::format("a curve cannot be called {:?}: it names a folder", curve));
  }
  if (files_.size() > most_curves && !files_.contains(curve)) {
    throw UsageError(fmt::format("{:?} is one curve too many: {} may have {}", curve,
                                 shown(folder_.native()), most_curves));
  }
  write(curve, records);
}

const NewFile& EventFolder::file_of(const std::string& curve) {
  if (files_.contains(curve)) return files_.at(curve);
  create_folder_or_refuse(folder_ / curve);
  const NewFile& file = files_.try_emplace(curve, next_file(folder_ / curve)).first->second;
  file.write(tfevents::opening({first_step_, unix_time()}));
  return file;
}

// No reader gets past half a record, so nothing may follow a failure.
void EventFolder::write(const std::string& curve, std::string_view records) try {
  if (!has_failed_) file_of(curve).write(records);
} catch (const Error& error) {
  give_up(error);
}

void EventFolder::give_up(const Error& error) {
  has_failed_ = true;
  warn(fmt::format("{}; TensorBoard gets no more", error.what()));
}

std::string EventFolder::scalars_json() const {
  Json series = Json::array();
  for (const std::string& curve : files_ | std::views::keys) {
    for (const auto& [tag, points] : scalars_in(folder_ / curve)) {
      if (!points.empty()) series.push_back(series_json(tag, curve, points));
    }
  }
  return json_line({{"format_version", json_version}, {"scalars", std::move(series)}}) + '\n';
}

}  // namespace stretto::detail::inline training
