// One file of text or tokens, mapped into memory. Opening it reads only its first page.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "stretto/training/formats/npy.hpp"

namespace stretto::detail {

enum class DataFormat { automatic, text, npy, llm_c, uint16, uint32 };

struct Tokens {
  IntegerArray values;
  /// Keeps `values` alive.
  std::shared_ptr<const void> owner;
  /// For messages.
  std::filesystem::path origin;
  /// Each is a byte of text, and not the work of a tokenizer.
  bool are_bytes = false;
  /// Those of a byte order mark, which come before `values`.
  std::int64_t skipped_bytes = 0;
  /// It was guessed to be text, and its first lines end as on Windows.
  bool has_crlf = false;
};

/// Throws a UsageError, also where the guess of a format would be in doubt.
Tokens open_tokens(const std::filesystem::path& path, DataFormat format);
Tokens tokens_of_text(std::string text, std::filesystem::path origin);

}  // namespace stretto::detail
