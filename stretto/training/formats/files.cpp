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

struct OpenFile {
  int descriptor;
  ~OpenFile() {
    if (descriptor >= 0) ::close(descriptor);
  }
};

// Without O_NONBLOCK, opening a pipe waits for a writer.
int open_to_read(const fs::path& path) {
  return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

std::size_t size_of(const OpenFile& file, const fs::path& path) {
  struct stat status{};
  if (file.descriptor < 0 || ::fstat(file.descriptor, &status) != 0) refuse(path, last_error());
  if (S_ISDIR(status.st_mode)) refuse(path, "is a folder, where a file is needed");
  if (!S_ISREG(status.st_mode)) refuse(path, "is a pipe or a device; save it to a file first");
  return static_cast<std::size_t>(status.st_size);
}

}  // namespace

void fail_to(std::string_view action, const fs::path& path) {
  const std::string cause = last_error();
  throw Error(fmt::format("cannot {} {}: {}", action, shown(path.native()), cause));
}

// Some network file systems cannot sync a folder, which is no reason to lose a model.
void sync_folder(const fs::path& folder) {
  const OpenFile file{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (file.descriptor >= 0) ::fsync(file.descriptor);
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

MappedFile::MappedFile(const fs::path& path) {
  const OpenFile file{open_to_read(path)};
  const std::size_t size = size_of(file, path);
  if (size == 0) return;
  void* start = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
  if (start == MAP_FAILED) refuse(path, "cannot be mapped into memory: " + last_error());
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

void OutputFile::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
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

void LogFile::cut_to(std::uint64_t bytes) const {
  if (::ftruncate(descriptor_, static_cast<off_t>(bytes)) != 0) fail_to("write", path_);
}

ReadFile::ReadFile(fs::path path)
    : path_(std::move(path)), size_(size_of({open_to_read(path_)}, path_)) {}

// It holds no descriptor, because a checkpoint may have more files than a process may open.
std::string ReadFile::read(std::uint64_t offset, std::size_t count) const {
  const OpenFile file{open_to_read(path_)};
  if (file.descriptor < 0) refuse(path_, last_error());
  std::string bytes(count, '\0');
  for (std::size_t done = 0; done < count;) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::pread(file.descriptor, &bytes[done], count - done, static_cast<off_t>(offset + done)));
    if (got <= 0) refuse(path_, got == 0 ? "was cut short while it was read" : last_error());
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
  staging_ = destination_.parent_path() / ("." + destination_.filename().native() + ".partial");
  fs::remove_all(staging_);
  if (::mkdir(staging_.c_str(), 0777) != 0) fail_to("create", staging_);
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
}

void StagedFolder::publish() {
  sync_folder(staging_);
  // A whole folder is worth keeping even if it cannot be given its name.
  const fs::path whole = std::exchange(staging_, {});
  const fs::path replaced = fs::path(whole).replace_extension("replaced");
  if (is_taken(destination_)) {
    fs::remove_all(replaced);
    if (::rename(destination_.c_str(), replaced.c_str()) != 0) fail_to("rename", destination_);
  }
  if (::rename(whole.c_str(), destination_.c_str()) != 0) fail_to("rename", whole);
  sync_folder(destination_.parent_path());
  fs::remove_all(replaced);
}

}  // namespace stretto::detail
