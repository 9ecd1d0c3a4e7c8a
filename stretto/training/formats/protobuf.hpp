// The wire format of protocol buffers, for a few small messages. The library itself is not used,
// since a program can load only one version of it, and LibTorch may have brought its own.
#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace stretto::detail::inline training::protobuf {

static_assert(std::endian::native == std::endian::little);

enum class WireType : std::uint8_t { varint = 0, fixed64 = 1, bytes = 2, fixed32 = 5 };

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

/// There must be as many bytes as a Number has.
template <class Number>
Number number_from(std::string_view bytes) {
  Number number{};
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

/// Its bytes, which grow field by field.
class Message : public std::string {
 public:
  Message& integer(int field, std::int64_t value);
  /// For strings, packed numbers and messages too.
  Message& bytes(int field, std::string_view value);

  template <class Number>
  Message& fixed(int field, Number value) {
    add_key(field, sizeof value == 8 ? WireType::fixed64 : WireType::fixed32);
    append(bytes_of(value));
    return *this;
  }

 private:
  void add_key(int field, WireType type);
  void add_varint(std::uint64_t value);
};

/// The last value of each field of a message, up to any damage. It points into those bytes.
class Fields {
 public:
  explicit Fields(std::string_view message);

  /// 0 or empty if it is absent.
  std::int64_t integer(int field) const;
  std::string_view bytes(int field) const;
  Fields message(int field) const { return Fields(bytes(field)); }

  template <class Number>
  std::optional<Number> fixed(int field) const {
    if (bytes(field).size() != sizeof(Number)) return std::nullopt;
    return number_from<Number>(bytes(field));
  }

 private:
  std::map<std::uint64_t, std::string_view> values_;
};

}  // namespace stretto::detail::inline training::protobuf
