#include "stretto/training/data/data_files.hpp"

#include <algorithm>
#include <set>
#include <span>
#include <system_error>
#include <utility>

#include <fmt/format.h>
#include <glob.h>
#include <sys/stat.h>

#include "stretto/training/data/tokens.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline training {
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

// Leading folders that exist are taken literally, even if their names have wildcards.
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

Paths files_under(const Paths& entries, std::set<Identity> passed) {
  Paths files;
  collect(entries, passed, files);
  return files;
}

Paths files_of(const fs::path& place, const fs::path& run_folder) {
  const struct stat status = status_of(place);
  const bool is_folder = S_ISDIR(status.st_mode);
  const bool is_pattern =
      !is_taken(place) && place.native().find_first_of(wildcards) != std::string::npos;
  if (!is_folder && !is_pattern) return {place};

  const Paths entries = is_folder ? entries_of(place) : matches_of(place);
  std::set<Identity> passed;
  if (is_folder) passed.insert(identity_of(status));
  std::set<Identity> and_run = passed;
  if (is_taken(run_folder)) and_run.insert(identity_of(status_of(run_folder)));
  Paths files = files_under(entries, and_run);
  if (files.empty()) files = files_under(entries, passed);
  if (files.empty()) refuse(place, is_folder ? "is a folder with no files" : "matches no file");
  return files;
}

bool holds_tokens(const fs::path& file) {
  const std::string extension = extension_of(file);
  return extension == ".npy" || extension == ".bin";
}

void keep_one_kind(const fs::path& folder, Paths& files, const FileSearch& search,
                   std::vector<std::string>& remarks) {
  // The tokens of a usual tokenizer take about half the bytes of their text.
  const off_t most_text_per_byte_of_tokens = search.vocabulary <= 256 ? 1 : 4;
  const std::optional<FileKind>& preferred = search.preferred;
  const auto with_tokens = std::ranges::count_if(files, holds_tokens);
  if (with_tokens == 0 || with_tokens == std::ssize(files)) return;
  off_t balance = 0;
  for (const fs::path& file : files)
    balance += status_of(file).st_size * (holds_tokens(file) ? most_text_per_byte_of_tokens : -1);
  const bool takes_tokens = preferred ? preferred == FileKind::tokens : balance >= 0;
  const auto is_other = [&](const fs::path& file) { return holds_tokens(file) != takes_tokens; };
  if (!preferred) {
    const auto others = std::ranges::count_if(files, is_other);
    remarks.push_back(
        fmt::format("{} has both text and tokens, and only its {} used: {} {} passed over; "
                    "--data-format decides",
                    shown(folder.native()), takes_tokens ? "tokens are" : "text is",
                    shown(std::ranges::find_if(files, is_other)->native()),
                    others == 1 ? "is" : fmt::format("and {} more are", others - 1)));
  }
  std::erase_if(files, is_other);
}

}  // namespace

Paths find_files(const std::vector<std::string>& places, const FileSearch& search,
                 std::vector<std::string>& remarks, const Paths& held_out) {
  // A shell's pattern may have matched the run's folder, and files that are held out.
  Paths named(places.begin(), places.end());
  if (named.size() > 1) named = without_files(named, {search.run_folder});
  Paths files;
  for (const fs::path& place : named) {
    Paths some = files_of(place, search.run_folder);
    if (S_ISDIR(status_of(place).st_mode)) keep_one_kind(place, some, search, remarks);
    std::ranges::move(some, std::back_inserter(files));
  }
  const fs::path first = files.empty() ? fs::path() : files.front();
  files = without_files(std::move(files), held_out);
  if (files.empty() && !places.empty()) {
    refuse(first,
           "is in --val-data, as is all else of --data, and what is held out is never "
           "trained on; give --val-data files of its own");
  }
  return files;
}

Paths without_files(Paths files, const Paths& others) {
  std::set<Identity> unwanted;
  for (const fs::path& other : others) {
    if (std::error_code ignored; fs::exists(other, ignored))
      unwanted.insert(identity_of(status_of(other)));
  }
  std::erase_if(files, [&](const fs::path& file) {
    return !unwanted.empty() && unwanted.contains(identity_of(status_of(file)));
  });
  return files;
}

}  // namespace stretto::detail::inline training
