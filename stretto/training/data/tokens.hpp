// One file of text or tokens, mapped into memory. Opening it reads only its first page.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "stretto/training/formats/npy.hpp"

namespace stretto::detail::inline training {

enum class DataFormat { automatic, text, npy, llm_c, uint16, uint32, jsonl };

struct Tokens {
  IntegerArray values;
  /// Keeps `values` alive.
  std::shared_ptr<const void> owner;
  /// For messages.
  std::filesystem::path origin;
  /// Each token is a byte of text, and does not come from a tokenizer.
  bool are_bytes = false;
  /// `values` are lines of JSON, whose text is yet to be taken out.
  bool is_jsonl = false;
  /// Where `values` lie in the file: after a header, or a byte order mark.
  std::uint64_t offset_bytes = 0;
  /// It was guessed to be text, and its first lines end as on Windows.
  bool has_crlf = false;
};

/// Throws a UsageError, also where the guess of a format would be in doubt.
Tokens open_tokens(const std::filesystem::path& path, DataFormat format);
/// In lower case.
std::string extension_of(const std::filesystem::path& path);

}  // namespace stretto::detail::inline training
