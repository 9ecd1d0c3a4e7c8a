// Files whose every failure names the path and the cause, on one line.
#pragma once

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline training {

/// A failure to write.
class FileError : public Error {
 public:
  FileError(const std::string& message, int cause) : Error(message), cause_(cause) {}

  /// As errno has it, or 0.
  int cause() const { return cause_; }
  /// Somebody may yet make room.
  bool is_disk_full() const { return cause_ == ENOSPC || cause_ == EDQUOT; }

 private:
  int cause_;
};

/// One line on standard error. It never throws, whatever has become of that.
void warn(std::string_view text);

/// A user's text for a message: as it is, or quoted and escaped if it could break the line.
std::string shown(std::string_view text);

/// Throws a UsageError that reads "PATH: WHY".
[[noreturn]] void refuse(const std::filesystem::path& path, std::string_view why);

/// Whether anything has this name, be it a dangling link.
bool is_taken(const std::filesystem::path& path);
/// Renames it to `name`, with `suffix` added as often as it takes to overwrite nothing.
std::filesystem::path move_aside(const std::filesystem::path& path, std::filesystem::path name,
                                 std::string_view suffix);
/// Creates the folders above it too. Throws a FileError.
void create_folder(const std::filesystem::path& folder);
/// The same for a folder that the user has named, so it throws a UsageError.
void create_folder_or_refuse(const std::filesystem::path& folder);

/// A regular file, read through the page cache, so it may be larger than memory. Copies share the
/// mapping.
class MappedFile {
 public:
  /// Throws a UsageError.
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return bytes_; }
  /// Stops counting the pages read so far against this process. They stay readable.
  void release_pages() const;

 private:
  std::shared_ptr<void> mapping_;
  std::string_view bytes_;
};

/// Unbuffered. Every failure is a FileError, `ulimit -f` included.
class OutputFile {
 public:
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes) const;
  /// Returns once what was written would survive a power cut.
  void sync() const;

 protected:
  OutputFile(std::filesystem::path path, int flags);
  /// Removes from `bytes` what it has written, also if it throws.
  void consume(std::string_view& bytes) const;

  std::filesystem::path path_;
  int descriptor_;
};

/// One that did not exist before, so that nothing is ever overwritten.
class NewFile : public OutputFile {
 public:
  explicit NewFile(std::filesystem::path path);
  void write_at(std::uint64_t offset, std::string_view bytes) const;
};

/// One that grows at its end, where other processes may write too.
class LogFile : public OutputFile {
 public:
  explicit LogFile(std::filesystem::path path);
  /// All of them, or none.
  void append(std::string_view bytes) const;
  void cut_to(std::uint64_t bytes) const;
};

/// A regular file that is read piece by piece, so that none of it stays in this process's memory.
class ReadFile {
 public:
  /// Both throw a UsageError.
  explicit ReadFile(std::filesystem::path path);
  std::string read(std::uint64_t offset, std::size_t count) const;

  std::uint64_t size() const { return size_; }

 private:
  std::filesystem::path path_;
  std::uint64_t size_ = 0;
};

/// Throws a FileError that reads "cannot ACTION PATH: " and what errno says.
[[noreturn]] void fail_to(std::string_view action, const std::filesystem::path& path);
/// Makes the names in it survive a power cut, on file systems that can.
void sync_folder(const std::filesystem::path& folder);

/// Creates, fills and syncs a NewFile.
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// A folder that appears under its name whole or not at all. It is filled under another name.
class StagedFolder {
 public:
  explicit StagedFolder(std::filesystem::path destination);
  /// Removes what was not published.
  ~StagedFolder();
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  const std::filesystem::path& path() const { return staging_; }
  /// The files in it must have been synced. If a folder is there, they are moved into it and all
  /// else in it stays. Of its files of the same names, `replaced` is lost, and any other that
  /// differs is renamed to NAME.old.
  void publish(const std::string& replaced = "");
  /// What killed processes have left. Only for a folder that no other process writes to.
  static void remove_leftovers(const std::filesystem::path& destination);

 private:
  std::filesystem::path destination_;
  std::filesystem::path staging_;
};

/// For a result that each run writes anew. The file has either its old bytes or all the new. It
/// makes the folders above it, and follows a link. Throws a UsageError, also if what has that name
/// is no regular file.
void replace_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace stretto::detail::inline training
