#include "stretto/training/data/samples.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail {
namespace {

DataFormat guess_format(const std::filesystem::path& path, std::string_view bytes) {
  if (path.extension() == ".npy" || is_npy(bytes)) return DataFormat::npy;
  // Either would train without complaint, on nonsense.
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    refuse(path, "is UTF-16 text; save it as UTF-8, or pass --data-format text to keep its bytes");
  }
  if (bytes.substr(0, 4096).find('\0') != bytes.npos) {
    refuse(path,
           "holds NUL bytes, so it is neither text nor .npy tokens; "
           "to train on its bytes as they are, pass --data-format text");
  }
  return DataFormat::text;
}

}  // namespace

Tokens open_tokens(const std::filesystem::path& path, DataFormat format) {
  const auto file = std::make_shared<MappedFile>(path);
  if (format == DataFormat::automatic) format = guess_format(path, file->bytes());
  if (format == DataFormat::npy) return {parse_npy(file->bytes(), path), file, path, false};
  return {{file->bytes()}, file, path, true};
}

Tokens tokens_of_text(std::string text, std::filesystem::path origin) {
  const auto owner = std::make_shared<std::string>(std::move(text));
  return {{*owner}, owner, std::move(origin), true};
}

Samples::Samples(Tokens tokens, std::int64_t seq_len, std::int64_t vocabulary)
    : tokens_(std::move(tokens)), seq_len_(seq_len), vocabulary_(vocabulary) {
  if (tokens_.values.size() <= seq_len) {
    refuse(
        tokens_.origin,
        fmt::format("is shorter than one sample: it has {} {}, and --seq-len {} needs {}",
                    tokens_.values.size(), are_bytes() ? "bytes" : "tokens", seq_len, seq_len + 1));
  }
}

void Samples::read(std::int64_t index, std::span<std::int64_t> row) const {
  std::int64_t offset = index * seq_len_;
  for (std::int64_t& place : row) place = token(offset++);
}

void Samples::check_vocabulary(std::int64_t most) const {
  const IntegerArray& values = tokens_.values;
  const bool all_fit = !values.is_signed && values.element_bytes < sizeof(std::int64_t) &&
                       std::int64_t{1} << (8 * values.element_bytes) <= vocabulary_;
  if (all_fit) return;
  const std::int64_t end = std::min(most, (count() * seq_len_) + 1);
  for (std::int64_t offset = 0; offset < end; ++offset) token(offset);
}

std::int64_t Samples::token(std::int64_t offset) const {
  const std::int64_t value = tokens_.values[offset];
  if (value < 0 || value >= vocabulary_) {
    refuse(tokens_.origin, fmt::format("{} {} at offset {} is outside the model's vocabulary of {}",
                                       are_bytes() ? "byte" : "token", value, offset, vocabulary_));
  }
  return value;
}

}  // namespace stretto::detail
