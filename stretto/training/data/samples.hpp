// Files of tokens cut into samples. With a sequence length of T, a file's sample i is its tokens iT
// to iT+T, both included: T inputs, and T targets one place on. Samples are numbered file after
// file, and none spans two. No token outside the vocabulary is handed out.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "stretto/training/data/tokens.hpp"

namespace stretto::detail {

class Samples {
 public:
  /// Both throw a UsageError if there is not even one, or if text is mixed with tokens.
  Samples(std::vector<std::filesystem::path> files, DataFormat format, std::int64_t seq_len,
          std::int64_t vocabulary);
  Samples(const Tokens& tokens, std::int64_t seq_len, std::int64_t vocabulary);

  std::int64_t count() const { return count_; }
  std::int64_t seq_len() const { return seq_len_; }
  bool are_bytes() const { return are_bytes_; }
  /// What the user may not expect of these files, a line for each.
  const std::vector<std::string>& remarks() const { return remarks_; }

  /// Fills `row`, which has seq_len() + 1 places. Throws a UsageError for a token outside the
  /// vocabulary, or a file that has changed. Any thread may call it.
  void read(std::int64_t index, std::span<std::int64_t> row) const;
  /// Throws now what read() would throw later, for the first `most` tokens, and for the first
  /// sample of every file beyond them.
  void check_vocabulary(std::int64_t most) const;

 private:
  using Open = std::function<Tokens(std::size_t file)>;

  /// A file with one sample or more.
  struct Part {
    std::size_t file = 0;
    std::int64_t tokens = 0;
    std::int64_t first_sample = 0;
  };

  /// Emptied every so many reads. That bounds both the mappings, of which a process may have fewer
  /// than a corpus has files, and the pages that count as this process's memory.
  struct Mapped {
    std::mutex mutex;
    std::map<std::size_t, Tokens> files;
    int reads = 0;
  };

  void survey(std::size_t files);
  Tokens reopen(const Part& part) const;
  std::int64_t token(const Tokens& tokens, std::int64_t index) const;

  Open open_;
  std::int64_t seq_len_;
  std::int64_t vocabulary_;
  std::vector<Part> parts_;
  std::int64_t count_ = 0;
  bool are_bytes_ = false;
  std::vector<std::string> remarks_;
  std::unique_ptr<Mapped> mapped_ = std::make_unique<Mapped>();
};

}  // namespace stretto::detail
