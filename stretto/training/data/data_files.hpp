// Which files a user means by files, folders and patterns. The answer is the same on every host
// that has the same files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace stretto::detail::inline training {

enum class FileKind { text, tokens };

struct FileSearch {
  /// A folder that holds both kinds gives only one. Tokens are in .npy and .bin files. Without a
  /// preference it gives its tokens, unless they are too few to have been made from its text: under
  /// a quarter of the text's bytes, or fewer bytes than the text for a vocabulary of up to 256.
  std::optional<FileKind> preferred;
  /// The run's own folder is skipped, unless there are no other files.
  std::filesystem::path run_folder;
  /// The size of the model's vocabulary. Tokens from a small one take no less room than their text.
  std::int64_t vocabulary = INT64_MAX;
};

/// In the order of `places`. A folder gives all that is under it and not hidden, and a pattern its
/// matches, both sorted by the bytes of their paths. None of `held_out` is among them, under any
/// name. Throws a UsageError if a folder or a pattern has no file, or all are held out. `remarks`
/// gains a note on skipped files that the user may have meant.
std::vector<std::filesystem::path> find_files(
    const std::vector<std::string>& places, const FileSearch& search,
    std::vector<std::string>& remarks, const std::vector<std::filesystem::path>& held_out = {});

/// Those of `files` that are none of `others`, under any name.
std::vector<std::filesystem::path> without_files(std::vector<std::filesystem::path> files,
                                                 const std::vector<std::filesystem::path>& others);

}  // namespace stretto::detail::inline training
