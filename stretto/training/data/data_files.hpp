// Which files a user means by files, folders and patterns. The answer is the same on every host
// that has the same files.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace stretto::detail {

enum class FileKind { text, tokens };

struct FileSearch {
  /// A folder that holds both kinds gives only these. Tokens are in .npy and .bin files.
  FileKind preferred = FileKind::tokens;
  /// Files and folders that a folder or a pattern passes over, unless it has nothing else.
  std::vector<std::filesystem::path> avoided;
};

/// In the order of `places`. A folder gives all that is under it and not hidden, and a pattern its
/// matches, both sorted by the bytes of their paths. Throws a UsageError if either gives nothing.
std::vector<std::filesystem::path> find_files(const std::vector<std::string>& places,
                                              const FileSearch& search);

}  // namespace stretto::detail
