// Files whose every failure names the path and the cause, on one line.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace stretto::detail {

/// A user's text for a message: as it is, or quoted and escaped if it could break the line.
std::string shown(std::string_view text);

/// Throws a UsageError that reads "PATH: WHY".
[[noreturn]] void refuse(const std::filesystem::path& path, std::string_view why);

/// Whether anything has this name, be it a dangling link.
bool is_taken(const std::filesystem::path& path);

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

/// An unbuffered file that did not exist before, so that nothing is ever overwritten.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path path);
  ~NewFile();
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  void write(std::string_view bytes);
  /// Returns once what was written would survive a power cut.
  void sync();

 private:
  std::filesystem::path path_;
  int descriptor_;
};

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
  /// The files in it must have been synced.
  void publish();

 private:
  std::filesystem::path destination_;
  std::filesystem::path staging_;
};

}  // namespace stretto::detail
