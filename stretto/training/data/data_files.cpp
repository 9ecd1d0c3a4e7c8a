#include "stretto/training/data/data_files.hpp"

#include <algorithm>
#include <set>
#include <span>
#include <system_error>
#include <utility>

#include <glob.h>
#include <sys/stat.h>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

using Paths = std::vector<fs::path>;
/// The same under all of a file's names.
using Identity = std::pair<dev_t, ino_t>;

constexpr std::string_view wildcards = "*?[";

struct stat status_of(const fs::path& path) {
  struct stat status{};
  ::stat(path.c_str(), &status);
  return status;
}

Identity identity_of(const struct stat& status) { return {status.st_dev, status.st_ino}; }

// The leading folders that exist stand for themselves, whatever is in their names.
Paths matches_of(const fs::path& pattern) {
  fs::path walked;
  fs::path escaped;
  for (const fs::path& part : pattern) {
    const bool is_literal = is_taken(walked /= part);
    std::string name;
    for (const char letter : part.native()) {
      if (is_literal && (letter == '\\' || wildcards.find(letter) != wildcards.npos)) name += '\\';
      name += letter;
    }
    escaped /= name;
  }
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): its unsafe part is expanding "~", which is off.
  ::glob(escaped.c_str(), GLOB_NOSORT, nullptr, &found);
  const std::span names(found.gl_pathv, found.gl_pathc);
  Paths matches(names.begin(), names.end());
  ::globfree(&found);
  return matches;
}

Paths entries_of(const fs::path& folder) {
  Paths entries;
  std::error_code error;
  for (const fs::path& entry : fs::directory_iterator(folder, error)) {
    if (!entry.filename().native().starts_with('.')) entries.push_back(entry);
  }
  if (error) refuse(folder, error.message());
  return entries;
}

// `passed` gains every folder, so that links cannot lead in a circle.
void collect(Paths entries, std::set<Identity>& passed, Paths& files) {
  std::ranges::sort(entries);
  for (fs::path& entry : entries) {
    const struct stat status = status_of(entry);
    if (passed.contains(identity_of(status))) continue;
    if (S_ISDIR(status.st_mode)) {
      passed.insert(identity_of(status));
      collect(entries_of(entry), passed, files);
    } else {
      files.push_back(std::move(entry));
    }
  }
}

Paths files_under(const Paths& entries, const FileSearch& search, std::set<Identity> passed) {
  for (const fs::path& path : search.avoided) {
    if (std::error_code ignored; fs::exists(path, ignored)) {
      passed.insert(identity_of(status_of(path)));
    }
  }
  Paths files;
  collect(entries, passed, files);
  return files;
}

Paths files_of(const fs::path& place, const FileSearch& search) {
  const struct stat status = status_of(place);
  const bool is_folder = S_ISDIR(status.st_mode);
  const bool is_pattern =
      !is_taken(place) && place.native().find_first_of(wildcards) != std::string::npos;
  if (!is_folder && !is_pattern) return {place};

  const Paths entries = is_folder ? entries_of(place) : matches_of(place);
  std::set<Identity> passed;
  if (is_folder) passed.insert(identity_of(status));
  Paths files = files_under(entries, search, passed);
  if (files.empty()) files = files_under(entries, {}, passed);
  if (files.empty()) refuse(place, is_folder ? "is a folder with no files" : "matches no file");

  const auto is_other_kind = [&](const fs::path& file) {
    const bool has_tokens = file.extension() == ".npy" || file.extension() == ".bin";
    return has_tokens != (search.preferred == FileKind::tokens);
  };
  if (is_folder && !std::ranges::all_of(files, is_other_kind)) std::erase_if(files, is_other_kind);
  return files;
}

}  // namespace

Paths find_files(const std::vector<std::string>& places, const FileSearch& search) {
  Paths files;
  for (const std::string& place : places) {
    std::ranges::move(files_of(place, search), std::back_inserter(files));
  }
  return files;
}

}  // namespace stretto::detail
