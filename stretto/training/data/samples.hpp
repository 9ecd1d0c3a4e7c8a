// Tokens cut into samples. With a sequence length of T, sample i is tokens iT to iT+T, both
// included: T inputs, and T targets one place on. No token outside the vocabulary is handed out.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "stretto/training/formats/npy.hpp"

namespace stretto::detail {

enum class DataFormat { automatic, text, npy };

struct Tokens {
  IntegerArray values;
  /// Keeps `values` alive.
  std::shared_ptr<const void> owner;
  /// For messages.
  std::filesystem::path origin;
  /// Each is a byte of text, and not the work of a tokenizer.
  bool are_bytes = false;
};

/// Maps a file. Throws a UsageError.
Tokens open_tokens(const std::filesystem::path& path, DataFormat format);
Tokens tokens_of_text(std::string text, std::filesystem::path origin);

class Samples {
 public:
  /// Throws a UsageError if there is not even one.
  Samples(Tokens tokens, std::int64_t seq_len, std::int64_t vocabulary);

  std::int64_t count() const { return (tokens_.values.size() - 1) / seq_len_; }
  std::int64_t seq_len() const { return seq_len_; }
  bool are_bytes() const { return tokens_.are_bytes; }

  /// Fills `row`, which has seq_len() + 1 places. Throws a UsageError for a token outside the
  /// vocabulary.
  void read(std::int64_t index, std::span<std::int64_t> row) const;
  /// Throws now what read() would throw later, for samples among the first `most` tokens.
  void check_vocabulary(std::int64_t most) const;

 private:
  std::int64_t token(std::int64_t offset) const;

  Tokens tokens_;
  std::int64_t seq_len_;
  std::int64_t vocabulary_;
};

}  // namespace stretto::detail
