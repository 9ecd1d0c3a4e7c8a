#include "stretto/training/checkpoints/format/folder.hpp"

#include <charconv>
#include <cstdio>
#include <regex>

#include <dirent.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/threads.hpp"

namespace stretto::detail::inline training {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* lock_name = ".lock";
constexpr std::string_view step_prefix = "step-";

std::shared_ptr<std::FILE> open_lock(const fs::path& folder, const char* mode) {
  std::FILE* file = std::fopen((folder / lock_name).c_str(), mode);
  return file ? std::shared_ptr<std::FILE>(file, std::fclose) : nullptr;
}

// A file system without locks, as Lustre can be mounted, must not keep a job from saving.
bool try_lock(int file, int kind, std::chrono::seconds timeout) {
  constexpr Duration pause = 10ms;
  for (Duration left = timeout; ::flock(file, kind | LOCK_NB) != 0 && errno == EWOULDBLOCK;
       left -= pause) {
    if (left <= 0s) return false;
    sleep_for(pause);
  }
  return true;
}

void take_lock(int file, const fs::path& folder, std::chrono::seconds timeout) {
  if (!try_lock(file, LOCK_EX, timeout))
    refuse(folder, "another job is writing there; stop it, or choose another folder");
}

void move(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_to("rename", from);
}

bool has_form(const fs::path& path, const char* form) {
  return std::regex_match(path.filename().native(), std::regex(form));
}

bool has_manifest(const fs::path& checkpoint) try {
  read_manifest(checkpoint);
  return true;
} catch (const UsageError&) {
  return false;
}

}  // namespace

fs::path checkpoint_path(const fs::path& folder, std::int64_t step) {
  return folder / fmt::format("{}{}", step_prefix, step);
}

fs::path staging_path(const fs::path& folder, std::int64_t step) {
  return folder / fmt::format(".{}{}.partial", step_prefix, step);
}

std::vector<std::int64_t> list_checkpoints(const fs::path& folder) {
  std::vector<std::int64_t> steps;
  std::error_code error;
  for (const fs::path& path : fs::directory_iterator(folder, error)) {
    const std::string name = path.filename();
    if (!name.starts_with(step_prefix)) continue;
    std::int64_t step = -1;
    std::from_chars(name.data() + step_prefix.size(), name.data() + name.size(), step);
    if (step >= 0 && checkpoint_path(folder, step).filename() == name) steps.push_back(step);
  }
  if (error && error != std::errc::no_such_file_or_directory) refuse(folder, error.message());
  std::ranges::sort(steps, std::greater{});
  return steps;
}

fs::path draft_path(const fs::path& folder, std::uint32_t number) {
  return folder / fmt::format(".draft-{:x}.partial", number);
}

void remove_saved_files(const fs::path& checkpoint) {
  const std::regex own(R"(shard-\d{5}\.safetensors|manifest\.json)");
  std::error_code ignored;
  if (fs::is_symlink(checkpoint, ignored)) return;
  for (const fs::path& path : fs::directory_iterator(checkpoint, ignored)) {
    if (std::regex_match(path.filename().native(), own)) fs::remove(path, ignored);
  }
  ::rmdir(checkpoint.c_str());
}

bool has_lock_file(const fs::path& folder) { return is_taken(folder / lock_name); }

std::shared_ptr<void> share_folder(const fs::path& folder, std::chrono::seconds timeout) {
  const auto lock = open_lock(folder, "re");
  return lock && try_lock(fileno(lock.get()), LOCK_SH, timeout) ? lock : nullptr;
}

// The ranks of a job that was just killed take up to a second to go.
void expect_unlocked(const fs::path& folder) {
  if (const auto lock = open_lock(folder, "r+e")) take_lock(fileno(lock.get()), folder, 2s);
}

std::shared_ptr<void> reserve_folder(const fs::path& folder) {
  create_folder_or_refuse(folder);
  DIR* opened = ::opendir(folder.c_str());
  if (opened == nullptr) fail_to("open", folder);
  std::shared_ptr<void> held(opened, [](void* each) { ::closedir(static_cast<DIR*>(each)); });
  take_lock(::dirfd(opened), folder, 2s);
  return held;
}

FolderLock::FolderLock(fs::path folder, std::chrono::seconds timeout) : folder_(std::move(folder)) {
  const auto lock = open_lock(folder_, "ae");
  if (!lock) fail_to("create", folder_ / lock_name);
  take_lock(fileno(lock.get()), folder_, timeout);
  lock_ = lock;
  for (const fs::path& path : fs::directory_iterator(folder_)) {
    if (path.extension() != ".partial") continue;
    if (has_form(path, R"(\.(mark|draft)-[-0-9a-f]+\.partial)")) ::unlink(path.c_str());
    if (has_form(path, R"(\.step-\d{1,18}\.partial)"))
      abandon(std::stoll(path.filename().native().substr(1 + step_prefix.size())));
  }
}

void FolderLock::publish(const Manifest& manifest) const {
  const fs::path staged = staging_path(folder_, manifest.step);
  try {
    write_file(staged / manifest_name, format_manifest(manifest));
    sync_folder(staged);
    // If this step is there already, an earlier attempt to save it failed on another host.
    set_aside_after(manifest.step - 1);
    move(staged, checkpoint_path(folder_, manifest.step));
  } catch (const Error&) {
    abandon(manifest.step);
    throw;
  }
  sync_folder(folder_);
}

void FolderLock::abandon(std::int64_t step) const {
  const fs::path staged = staging_path(folder_, step);
  remove_saved_files(staged);
  try {
    if (is_taken(staged)) move_aside(staged, checkpoint_path(folder_, step), ".pruned");
  } catch (const FileError& error) {
    warn(error.what());
  }
}

// A checkpoint is renamed before it is removed, so that a kill never leaves half of one visible.
void FolderLock::prune(Retention kept) const {
  for (const std::int64_t step : list_checkpoints(folder_)) {
    const fs::path path = checkpoint_path(folder_, step);
    std::error_code error;
    if (fs::is_symlink(path, error) || !has_manifest(path)) continue;
    const bool is_last_good = step < kept.one_before;
    if (is_last_good) kept.one_before = 0;
    if (kept.newest-- > 0 || is_last_good) continue;
    fs::rename(path, staging_path(folder_, step), error);
    if (!error) abandon(step);
  }
}

void FolderLock::set_aside_after(std::int64_t step, std::string_view suffix) const {
  for (const std::int64_t later : list_checkpoints(folder_)) {
    if (later <= step) return;
    const fs::path path = checkpoint_path(folder_, later);
    move_aside(path, path, suffix);
  }
}

}  // namespace stretto::detail::inline training
