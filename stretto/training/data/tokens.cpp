#include "stretto/training/data/tokens.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/text.hpp"
#include "stretto/training/formats/files.hpp"
#include "stretto/training/formats/llm_c.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t head_bytes = 4096;
/// Fewer bytes than this could look like anything by chance.
constexpr std::size_t telling_bytes = 128;

bool looks_like_ascii(std::string_view head) {
  return std::ranges::all_of(head, [](char letter) {
    return (letter >= ' ' && letter <= '~') || (letter >= '\t' && letter <= '\r');
  });
}

// Read as uint16, every other token would be the upper half of one: below 8 for any vocabulary of
// up to half a million.
bool looks_like_uint32(std::string_view head) {
  const IntegerArray halves{head, 2};
  std::array<std::int64_t, 2> greatest{};
  for (std::int64_t index = 0; index < halves.size(); ++index) {
    greatest.at(index % 2) = std::max(greatest.at(index % 2), halves[index]);
  }
  return greatest[0] >= 8 && greatest[1] < 8;
}

// Each thing that it refuses would train without complaint, on nonsense.
DataFormat guess_format(const fs::path& path, std::string_view head) {
  if (path.extension() == ".npy" || is_npy(head)) return DataFormat::npy;
  if (is_llm_c(head)) return DataFormat::llm_c;
  if (path.extension() == ".bin") {
    if (head.starts_with("PK\3\4")) refuse(path, "is a zip file, as torch.save writes, not tokens");
    if (head.size() >= telling_bytes && looks_like_ascii(head)) {
      refuse(path, "is named as tokens and looks like text; pass --data-format text or uint16");
    }
    if (head.size() >= telling_bytes && looks_like_uint32(head)) {
      refuse(path, "seems to have tokens wider than 16 bits; pass --data-format uint32 or uint16");
    }
    return DataFormat::uint16;
  }
  if (head.starts_with("\x1f\x8b") || head.starts_with("\x28\xb5\x2f\xfd")) {
    refuse(path, "is compressed; unpack it first");
  }
  return DataFormat::text;
}

// Only its start is checked, since a corpus may be larger than memory.
std::string_view guessed_text(std::string_view bytes, const fs::path& path) try {
  return utf8_text(bytes, shown(path.native()), head_bytes);
} catch (const UsageError& error) {
  throw UsageError(fmt::format(
      "{}, or pass --data-format text for its bytes as they are, or uint16 or uint32 for tokens",
      error.what()));
}

IntegerArray bare_tokens(std::string_view file, std::size_t width, const fs::path& path) {
  if (file.size() % width != 0) {
    refuse(path, fmt::format("has {} bytes, which is no whole number of uint{} tokens", file.size(),
                             8 * width));
  }
  return {file, width};
}

}  // namespace

Tokens open_tokens(const fs::path& path, DataFormat format) {
  const auto file = std::make_shared<MappedFile>(path);
  const std::string_view bytes = file->bytes();
  const std::string_view head = bytes.substr(0, head_bytes);
  const bool is_guessed = format == DataFormat::automatic;
  if (is_guessed) format = guess_format(path, head);
  if (format == DataFormat::npy) return {parse_npy(bytes, path), file, path};
  if (format == DataFormat::llm_c) return {parse_llm_c(bytes, path), file, path};
  if (format == DataFormat::uint16) return {bare_tokens(bytes, 2, path), file, path};
  if (format == DataFormat::uint32) return {bare_tokens(bytes, 4, path), file, path};
  const auto skipped = is_guessed ? guessed_text(bytes, path).data() - bytes.data() : 0;
  return {.values = {bytes.substr(skipped)},
          .owner = file,
          .origin = path,
          .are_bytes = true,
          .skipped_bytes = skipped,
          .has_crlf = is_guessed && head.find("\r\n") != head.npos};
}

Tokens tokens_of_text(std::string text, fs::path origin) {
  const auto owner = std::make_shared<std::string>(std::move(text));
  return {{*owner}, owner, std::move(origin), true};
}

}  // namespace stretto::detail
