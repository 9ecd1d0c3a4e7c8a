#include "stretto/training/formats/files.hpp"

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline training {
namespace {

namespace fs = std::filesystem;

// Without O_NONBLOCK, opening a pipe waits for a writer.
int open_to_read(const fs::path& path) {
  return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

std::size_t size_of(const Descriptor& file, const fs::path& path) {
  struct stat status{};
  if (file.number() < 0 || ::fstat(file.number(), &status) != 0) refuse(path, last_system_error());
  if (S_ISDIR(status.st_mode)) refuse(path, "is a folder, where a file is needed");
  if (!S_ISREG(status.st_mode)) refuse(path, "is a pipe or a device; save it to a file first");
  return static_cast<std::size_t>(status.st_size);
}

// Past `ulimit -f`, a write fails and its thread gets SIGXFSZ, which would end the process.
ssize_t write_within_limit(int descriptor, std::string_view bytes) {
  sigset_t too_large;
  sigset_t before;
  sigemptyset(&too_large);
  sigaddset(&too_large, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &too_large, &before);
  const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
  const int cause = errno;
  const timespec at_once{};
  if (written < 0 && cause == EFBIG) sigtimedwait(&too_large, nullptr, &at_once);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = cause;
  return written;
}

std::string staging_prefix(const fs::path& destination) {
  return "." + destination.filename().native() + ".stretto-";
}

}  // namespace

void fail_to(std::string_view action, const fs::path& path) {
  const int cause = errno;
  throw FileError(fmt::format("cannot {} {}: {}", action, shown(path.native()),
                              std::generic_category().message(cause)),
                  cause);
}

void warn(std::string_view text) { std::fputs(fmt::format("stretto: {}\n", text).c_str(), stderr); }

// Some network file systems cannot sync a folder, which is no reason to lose a model.
void sync_folder(const fs::path& folder) {
  const Descriptor file{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (file.number() >= 0) ::fsync(file.number());
}

std::string shown(std::string_view text) {
  std::string escaped = fmt::format("{:?}", text);
  return !text.empty() && escaped.size() == text.size() + 2 ? std::string(text) : escaped;
}

void refuse(const fs::path& path, std::string_view why) {
  throw UsageError(fmt::format("{}: {}", shown(path.native()), why));
}

bool is_taken(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

fs::path move_aside(const fs::path& path, fs::path name, std::string_view suffix) {
  do name += suffix;
  while (is_taken(name));
  if (::rename(path.c_str(), name.c_str()) != 0) fail_to("rename", path);
  return name;
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  errno = error.value();
  if (error) fail_to("create", folder);
}

void create_folder_or_refuse(const fs::path& folder) try {
  create_folder(folder);
} catch (const FileError& error) {
  refuse(folder, "cannot be created: " + std::generic_category().message(error.cause()));
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file{open_to_read(path)};
  const std::size_t size = size_of(file, path);
  if (size == 0) return;
  void* start = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (start == MAP_FAILED) refuse(path, "cannot be mapped into memory: " + last_system_error());
  mapping_.reset(start, [size](void* address) { ::munmap(address, size); });
  bytes_ = {static_cast<const char*>(start), size};
}

void MappedFile::release_pages() const {
  if (mapping_) ::madvise(mapping_.get(), bytes_.size(), MADV_DONTNEED);
}

OutputFile::OutputFile(fs::path path, int flags)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666)) {
  if (descriptor_ < 0) fail_to("create", path_);
}

OutputFile::~OutputFile() { ::close(descriptor_); }

void OutputFile::write(std::string_view bytes) const { consume(bytes); }

void OutputFile::consume(std::string_view& bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = write_within_limit(descriptor_, bytes);
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno != EINTR) {
      fail_to("write", path_);
    }
  }
}

void OutputFile::sync() const {
  if (::fsync(descriptor_) != 0) fail_to("write", path_);
}

NewFile::NewFile(fs::path path) : OutputFile(std::move(path), O_EXCL) {}

void NewFile::write_at(std::uint64_t offset, std::string_view bytes) const {
  if (::lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) fail_to("write", path_);
  write(bytes);
}

LogFile::LogFile(fs::path path) : OutputFile(std::move(path), O_APPEND) {}

void LogFile::append(std::string_view bytes) const {
  std::string_view left = bytes;
  try {
    consume(left);
  } catch (const FileError&) {
    const std::size_t written = bytes.size() - left.size();
    if (written > 0) cut_to(::lseek(descriptor_, 0, SEEK_CUR) - written);
    throw;
  }
}

void LogFile::cut_to(std::uint64_t bytes) const {
  if (::ftruncate(descriptor_, static_cast<off_t>(bytes)) != 0) fail_to("write", path_);
}

ReadFile::ReadFile(fs::path path)
    : path_(std::move(path)), size_(size_of(Descriptor(open_to_read(path_)), path_)) {}

// It holds no descriptor, because a checkpoint may have more files than a process may open.
std::string ReadFile::read(std::uint64_t offset, std::size_t count) const {
  const Descriptor file{open_to_read(path_)};
  if (file.number() < 0) refuse(path_, last_system_error());
  std::string bytes(count, '\0');
  for (std::size_t done = 0; done < count;) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::pread(file.number(), &bytes[done], count - done, static_cast<off_t>(offset + done)));
    if (got <= 0) refuse(path_, got == 0 ? "was cut short while it was read" : last_system_error());
    done += got;
  }
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) {
  const NewFile file(path);
  file.write(bytes);
  file.sync();
}

StagedFolder::StagedFolder(fs::path destination) : destination_(std::move(destination)) {
  staging_ = destination_.parent_path() /
             fmt::format("{}{:08x}.partial", staging_prefix(destination_), std::random_device()());
  if (::mkdir(staging_.c_str(), 0777) != 0) fail_to("create", staging_);
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
}

void StagedFolder::publish(const std::string& replaced) {
  sync_folder(staging_);
  // A whole folder is worth keeping even if it cannot be given its name.
  const fs::path whole = std::exchange(staging_, {});
  // A link may lead to a folder that is not ours to change.
  if (is_taken(destination_) && !fs::is_directory(fs::symlink_status(destination_)))
    move_aside(destination_, destination_, ".old");
  if (!is_taken(destination_)) {
    if (::rename(whole.c_str(), destination_.c_str()) != 0) fail_to("rename", whole);
    return sync_folder(destination_.parent_path());
  }
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(whole), {})) {
    const fs::path place = destination_ / file.filename();
    if (is_taken(place) && file.filename() != replaced &&
        !(fs::is_regular_file(place) && MappedFile(place).bytes() == MappedFile(file).bytes())) {
      warn(fmt::format("{} differed from the run's, and is kept as {}", shown(place.native()),
                       move_aside(place, place, ".old").filename().native()));
    }
    if (::rename(file.c_str(), place.c_str()) != 0) fail_to("rename", file);
  }
  sync_folder(destination_);
  fs::remove(whole);
}

void StagedFolder::remove_leftovers(const fs::path& destination) {
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(destination.parent_path(), ignored)) {
    const std::string name = path.filename();
    if (name.starts_with(staging_prefix(destination)) && name.ends_with(".partial"))
      fs::remove_all(path, ignored);
  }
}

void replace_file(const std::filesystem::path& path, std::string_view bytes) {
  fs::path staging;
  try {
    const fs::path target = fs::weakly_canonical(fs::absolute(path));
    if (is_taken(target) && !fs::is_regular_file(target)) refuse(path, "is not a regular file");
    fs::create_directories(target.parent_path());
    staging = target.parent_path() / ("." + target.filename().native() + ".partial");
    fs::remove(staging);
    write_file(staging, bytes);
    fs::rename(staging, target);
  } catch (const fs::filesystem_error& error) {
    refuse(path, "cannot be written: " + error.code().message());
  } catch (const Error& error) {
    std::error_code ignored;
    fs::remove(staging, ignored);
    throw UsageError(error.what());
  }
}

}  // namespace stretto::detail::inline training
