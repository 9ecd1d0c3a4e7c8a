// A .jsonl file as one text: the "text" of each line, and a newline after each. Only a sparse index
// is in memory, and lines are parsed again as they are needed.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace stretto::detail::inline training {

/// Its calls throw a UsageError that names a line which has no text.
class JsonlIndex {
 public:
  /// Gives a range of the file's bytes.
  using Read = std::function<std::string(std::uint64_t offset, std::size_t count)>;

  /// Reads the first `bytes` of the file, once.
  JsonlIndex(const Read& read, std::uint64_t bytes, std::string path);

  std::int64_t text_bytes() const { return marks_.back().text_offset; }
  std::string text(const Read& read, std::int64_t first, std::int64_t count) const;

 private:
  /// The start of a line, or the end of the last.
  struct Mark {
    std::uint64_t offset = 0;
    std::int64_t text_offset = 0;
    std::int64_t line = 1;
  };

  /// Removes the first line from `lines`, and returns its "text".
  std::string take_text(std::string_view& lines, std::int64_t number) const;

  std::string path_;
  std::vector<Mark> marks_{Mark{}};
};

}  // namespace stretto::detail::inline training
