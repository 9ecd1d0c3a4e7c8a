#include "stretto/training/formats/files.hpp"

#include <cerrno>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

std::string last_error() { return std::generic_category().message(errno); }

[[noreturn]] void fail(std::string_view action, const fs::path& path) {
  const std::string cause = last_error();
  throw Error(fmt::format("cannot {} {}: {}", action, shown(path.native()), cause));
}

struct OpenFile {
  int descriptor;
  ~OpenFile() {
    if (descriptor >= 0) ::close(descriptor);
  }
};

/// Some network file systems cannot sync a folder, which is no reason to lose a model.
void try_to_sync(const fs::path& folder) {
  const OpenFile file{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (file.descriptor >= 0) ::fsync(file.descriptor);
}

}  // namespace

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

MappedFile::MappedFile(const fs::path& path) {
  // Without O_NONBLOCK, opening a pipe waits for a writer.
  const OpenFile file{::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status{};
  if (file.descriptor < 0 || ::fstat(file.descriptor, &status) != 0) refuse(path, last_error());
  if (S_ISDIR(status.st_mode)) refuse(path, "is a folder, where a file is needed");
  if (!S_ISREG(status.st_mode)) refuse(path, "is a pipe or a device; save it to a file first");
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return;
  void* start = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
  if (start == MAP_FAILED) refuse(path, "cannot be mapped into memory: " + last_error());
  mapping_.reset(start, [size](void* address) { ::munmap(address, size); });
  bytes_ = {static_cast<const char*>(start), size};
}

void MappedFile::release_pages() const {
  if (mapping_) ::madvise(mapping_.get(), bytes_.size(), MADV_DONTNEED);
}

NewFile::NewFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail("create", path_);
}

NewFile::~NewFile() { ::close(descriptor_); }

void NewFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno != EINTR) {
      fail("write", path_);
    }
  }
}

void NewFile::sync() {
  if (::fsync(descriptor_) != 0) fail("write", path_);
}

void write_file(const fs::path& path, std::string_view bytes) {
  NewFile file(path);
  file.write(bytes);
  file.sync();
}

StagedFolder::StagedFolder(fs::path destination) : destination_(std::move(destination)) {
  staging_ = destination_.parent_path() / ("." + destination_.filename().native() + ".partial");
  fs::remove_all(staging_);
  if (::mkdir(staging_.c_str(), 0777) != 0) fail("create", staging_);
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
}

void StagedFolder::publish() {
  try_to_sync(staging_);
  // A whole folder is worth keeping even if it cannot be given its name.
  const fs::path whole = std::exchange(staging_, {});
  if (::rename(whole.c_str(), destination_.c_str()) != 0) fail("rename", whole);
  try_to_sync(destination_.parent_path());
}

}  // namespace stretto::detail
