#include "stretto/training/formats/protobuf.hpp"

namespace stretto::detail::inline training::protobuf {
namespace {

constexpr unsigned type_bits = 3;
constexpr unsigned digit_bits = 7;
/// Set in each byte of a varint but the last.
constexpr unsigned more = 1U << digit_bits;

std::optional<std::uint64_t> take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (unsigned shift = 0; shift < 64 && !bytes.empty(); shift += digit_bits) {
    const auto byte = static_cast<unsigned char>(bytes.front());
    bytes.remove_prefix(1);
    value |= std::uint64_t{byte % more} << shift;
    if (byte < more) return value;
  }
  return std::nullopt;
}

/// Of the value at the front of `bytes`, from which it removes any length that comes first.
std::optional<std::uint64_t> take_size(std::string_view& bytes, WireType type) {
  if (type == WireType::bytes) return take_varint(bytes);
  if (type == WireType::fixed64) return 8;
  if (type == WireType::fixed32) return 4;
  std::string_view rest = bytes;
  if (type != WireType::varint || !take_varint(rest)) return std::nullopt;
  return bytes.size() - rest.size();
}

}  // namespace

Message& Message::integer(int field, std::int64_t value) {
  add_key(field, WireType::varint);
  add_varint(static_cast<std::uint64_t>(value));
  return *this;
}

Message& Message::bytes(int field, std::string_view value) {
  add_key(field, WireType::bytes);
  add_varint(value.size());
  append(value);
  return *this;
}

void Message::add_key(int field, WireType type) {
  add_varint((static_cast<std::uint64_t>(field) << type_bits) | static_cast<unsigned>(type));
}

void Message::add_varint(std::uint64_t value) {
  for (; value >= more; value >>= digit_bits) push_back(static_cast<char>(value | more));
  push_back(static_cast<char>(value));
}

Fields::Fields(std::string_view message) {
  while (const auto key = take_varint(message)) {
    const auto size = take_size(message, static_cast<WireType>(*key % (1U << type_bits)));
    if (!size || *size > message.size()) return;
    values_[*key >> type_bits] = message.substr(0, *size);
    message.remove_prefix(*size);
  }
}

std::int64_t Fields::integer(int field) const {
  std::string_view digits = bytes(field);
  return static_cast<std::int64_t>(take_varint(digits).value_or(0));
}

std::string_view Fields::bytes(int field) const {
  const auto found = values_.find(field);
  return found == values_.end() ? std::string_view() : found->second;
}

}  // namespace stretto::detail::inline training::protobuf
