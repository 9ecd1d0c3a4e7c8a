#include "stretto/training/data/tokens.hpp"

#include <algorithm>
#include <locale>
#include <utility>

#include <boost/algorithm/string/case_conv.hpp>
#include <fmt/format.h>

#include "stretto/runtime/support/text.hpp"
#include "stretto/training/formats/files.hpp"
#include "stretto/training/formats/llm_c.hpp"

namespace stretto::detail::inline training {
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
  const std::string extension = extension_of(path);
  if (extension == ".npy" || is_npy(head)) return DataFormat::npy;
  if (is_llm_c(head)) return DataFormat::llm_c;
  if (extension == ".bin") {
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
  if (head.find('\0') != head.npos) {
    refuse(path,
           "holds NUL bytes, so it is not UTF-8 text, and no header or name says that it is "
           "tokens; save UTF-16 as UTF-8, or pass --data-format text for its bytes as they are, "
           "or uint16 or uint32");
  }
  return extension == ".jsonl" || extension == ".ndjson" ? DataFormat::jsonl : DataFormat::text;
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
  Tokens tokens{.owner = file, .origin = path, .is_jsonl = format == DataFormat::jsonl};
  if (format == DataFormat::npy) {
    tokens.values = parse_npy(bytes, path);
  } else if (format == DataFormat::llm_c) {
    tokens.values = parse_llm_c(bytes, path);
  } else if (format == DataFormat::uint16 || format == DataFormat::uint32) {
    tokens.values = bare_tokens(bytes, format == DataFormat::uint16 ? 2 : 4, path);
  } else {
    // Bytes that are tokens are never decoded, so their encoding does not matter.
    tokens.values = {is_guessed || tokens.is_jsonl ? without_byte_order_mark(bytes) : bytes};
    tokens.are_bytes = true;
    tokens.has_crlf = is_guessed && !tokens.is_jsonl && head.find("\r\n") != head.npos;
  }
  tokens.offset_bytes = tokens.values.bytes.data() - bytes.data();
  return tokens;
}

std::string extension_of(const fs::path& path) {
  return boost::to_lower_copy(path.extension().string(), std::locale::classic());
}

}  // namespace stretto::detail::inline training
