// Files of tokens cut into samples. With a sequence length of T, a file's sample i is its tokens iT
// to iT+T, both included: T inputs, and T targets one place on. Samples are numbered file after
// file, and none spans two. No token outside the vocabulary is handed out.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stretto/training/data/pinned_file.hpp"

namespace stretto::detail::inline training {

class Samples {
 public:
  /// It reads nothing yet. Throws a UsageError if there is not even one sample.
  Samples(std::vector<PinnedReader> files, std::int64_t seq_len, std::int64_t vocabulary);

  std::int64_t count() const { return count_; }
  std::int64_t seq_len() const { return seq_len_; }
  bool are_bytes() const { return parts_.front().reader.file().are_bytes; }
  /// A warning for the user, if some files are too short to give a sample.
  const std::optional<std::string>& remark() const { return remark_; }

  /// Fills `row`, which has seq_len() + 1 places. Throws a UsageError for a token outside the
  /// vocabulary, or a file that has changed. Any thread may call it.
  void read(std::int64_t index, std::span<std::int64_t> row) const;
  /// Throws now what read() would throw later of a file that has changed.
  void verify() const;
  /// Throws now what read() would throw later, for the first `most` tokens, and for the first
  /// sample of every file beyond them.
  void check_vocabulary(std::int64_t most) const;

 private:
  /// A file with one sample or more.
  struct Part {
    mutable PinnedReader reader;
    std::int64_t first_sample = 0;
  };

  void read_tokens(const Part& part, std::int64_t first, std::span<std::int64_t> tokens) const;

  std::int64_t seq_len_;
  std::int64_t vocabulary_;
  std::vector<Part> parts_;
  std::int64_t count_ = 0;
  std::optional<std::string> remark_;
  std::unique_ptr<std::mutex> reading_ = std::make_unique<std::mutex>();
};

}  // namespace stretto::detail::inline training
