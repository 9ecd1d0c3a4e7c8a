#include "stretto/training/formats/npy.hpp"

#include <charconv>
#include <optional>

#include <fmt/format.h>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline training {
namespace {

constexpr std::string_view magic = "\x93NUMPY";

/// What lies between `open` and `close` after `key`, in the Python dictionary that is the header.
std::optional<std::string_view> field(std::string_view header, std::string_view key, char open,
                                      char close) {
  const std::size_t named = header.find(key);
  if (named == header.npos) return std::nullopt;
  const std::size_t begin = header.find(open, named + key.size());
  if (begin == header.npos) return std::nullopt;
  const std::size_t end = header.find(close, begin + 1);
  if (end == header.npos) return std::nullopt;
  return header.substr(begin + 1, end - begin - 1);
}

bool is_among(char letter, std::string_view letters) {
  return letters.find(letter) != letters.npos;
}

}  // namespace

std::int64_t IntegerArray::operator[](std::int64_t index) const {
  const char* element = bytes.data() + (static_cast<std::size_t>(index) * element_bytes);
  std::uint64_t value = 0;
  for (std::size_t i = 0; i < element_bytes; ++i) {
    const char byte = element[big_endian ? i : element_bytes - 1 - i];
    value = value << 8 | static_cast<unsigned char>(byte);
  }
  const std::size_t spare_bits = is_signed ? 64 - (8 * element_bytes) : 0;
  return static_cast<std::int64_t>(value << spare_bits) >> spare_bits;
}

bool is_npy(std::string_view file) { return file.starts_with(magic); }

IntegerArray parse_npy(std::string_view file, const std::filesystem::path& origin) {
  if (!is_npy(file)) refuse(origin, "is not a .npy file; for text, pass --data-format text");
  const std::string_view cut_short = "damaged .npy file: it ends inside its header";
  constexpr std::size_t length_at = magic.size() + 2;
  if (file.size() < length_at + 4) refuse(origin, cut_short);
  const int version = static_cast<unsigned char>(file[magic.size()]);
  if (version < 1 || version > 3) refuse(origin, fmt::format("unknown .npy version {}", version));
  const std::size_t width = version == 1 ? 2 : 4;
  const auto length = static_cast<std::size_t>(IntegerArray{file.substr(length_at), width}[0]);
  file.remove_prefix(length_at + width);
  if (length > file.size()) refuse(origin, cut_short);

  const auto type = field(file.substr(0, length), "'descr'", '\'', '\'');
  const auto shape = field(file.substr(0, length), "'shape'", '(', ')');
  if (!type || !shape) refuse(origin, "damaged .npy file: its header lacks a dtype or a shape");
  if (type->size() != 3 || !is_among((*type)[0], "<>|") || !is_among((*type)[1], "iu") ||
      !is_among((*type)[2], "1248")) {
    refuse(origin, fmt::format("has dtype {}, and tokens must be integers", shown(*type)));
  }
  std::uint64_t count = 0;
  const auto [rest, error] = std::from_chars(shape->data(), shape->data() + shape->size(), count);
  if (error != std::errc() || shape->substr(rest - shape->data()) != ",") {
    refuse(origin, fmt::format("has shape ({}), and tokens must be one row; save array.ravel()",
                               shown(*shape)));
  }

  const IntegerArray array{.bytes = file.substr(length),
                           .element_bytes = static_cast<std::size_t>((*type)[2] - '0'),
                           .is_signed = (*type)[1] == 'i',
                           .big_endian = (*type)[0] == '>'};
  if (array.bytes.size() % array.element_bytes != 0 ||
      array.bytes.size() / array.element_bytes != count) {
    refuse(origin, fmt::format("damaged .npy file: {} bytes of data for {} elements of dtype {}",
                               array.bytes.size(), count, *type));
  }
  return array;
}

}  // namespace stretto::detail::inline training
