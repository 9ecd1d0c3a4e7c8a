// Turns plain structs into packets and back. Buffers travel beside the bytes, uncopied. Reading
// checks every length against what is left, so damaged input throws and never over-allocates.
//
// Numbers, enums, strings, durations, Buffers, and optionals, pairs, variants, vectors, arrays,
// maps and structs of these need nothing. Specialise Codec for any other type.
#pragma once

#include <array>
#include <bit>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <boost/pfr/core.hpp>

#include "stretto/runtime/buffer.hpp"

namespace stretto {

namespace detail::inline runtime {

struct Packet {
  std::string bytes;
  std::vector<Buffer> buffers;
};

}  // namespace detail::inline runtime

namespace wire {

static_assert(std::endian::native == std::endian::little, "numbers travel as they lie in memory");

template <class T>
struct Codec;

class Writer {
 public:
  /// Without a packet it only measures.
  explicit Writer(detail::Packet* packet = nullptr) : packet_(packet) {}

  template <class T>
  void write(const T& value) {
    Codec<T>::write(*this, value);
  }
  void write_bytes(const void* data, std::size_t bytes) {
    size_ += bytes;
    if (packet_ && bytes > 0) packet_->bytes.append(static_cast<const char*>(data), bytes);
  }
  void attach(const Buffer& buffer);

  bool only_measures() const { return packet_ == nullptr; }
  /// Bytes written, buffers included.
  std::size_t size() const { return size_; }

 private:
  detail::Packet* packet_;
  std::size_t size_ = 0;
};

class Reader {
 public:
  explicit Reader(const detail::Packet& packet) : packet_(packet) {}

  template <class T>
  T read() {
    return Codec<T>::read(*this);
  }
  void read_bytes(void* data, std::size_t bytes) {
    expect(bytes <= packet_.bytes.size() - position_, "too few bytes");
    if (bytes > 0) std::memcpy(data, packet_.bytes.data() + position_, bytes);
    position_ += bytes;
  }
  /// A count of items that each take `item_bytes` or more.
  std::size_t read_count(std::size_t item_bytes = 1);
  Buffer detach();

  std::size_t position() const { return position_; }
  /// Throws unless `holds`.
  static void expect(bool holds, const char* what) {
    if (!holds) refuse(what);
  }
  void expect_end() const;

 private:
  [[noreturn]] static void refuse(const char* what);

  const detail::Packet& packet_;
  std::size_t position_ = 0;
  std::size_t next_buffer_ = 0;
};

template <class T>
detail::Packet encode(const T& value) {
  detail::Packet packet;
  Writer(&packet).write(value);
  return packet;
}

template <class T>
T decode(const detail::Packet& packet) {
  Reader reader(packet);
  T value = reader.read<T>();
  reader.expect_end();
  return value;
}

template <class T>
concept Scalar = (std::is_arithmetic_v<T> || std::is_enum_v<T>) && !std::is_same_v<T, bool>;

template <class T>
struct Codec {
  static_assert(std::is_aggregate_v<T>,
                "this type cannot travel between ranks: specialise stretto::wire::Codec for it, "
                "or give the message `static constexpr bool local_only = true`");

  static void write(Writer& out, const T& value) {
    if constexpr (std::is_empty_v<T>) out.write(false);  // Every item takes a byte: see read_count.
    boost::pfr::for_each_field(value, [&](const auto& field) { out.write(field); });
  }
  static T read(Reader& in) {
    if constexpr (std::is_empty_v<T>) in.read<bool>();
    T value{};
    boost::pfr::for_each_field(value, [&]<class Field>(Field& field) { field = in.read<Field>(); });
    return value;
  }
};

template <Scalar T>
struct Codec<T> {
  static void write(Writer& out, T value) { out.write_bytes(&value, sizeof value); }
  static T read(Reader& in) {
    T value;
    in.read_bytes(&value, sizeof value);
    return value;
  }
};

template <>
struct Codec<bool> {
  static void write(Writer& out, bool value) { out.write(static_cast<std::uint8_t>(value)); }
  static bool read(Reader& in) { return in.read<std::uint8_t>() != 0; }
};

template <>
struct Codec<Buffer> {
  static void write(Writer& out, const Buffer& value);
  static Buffer read(Reader& in);
};

template <>
struct Codec<std::string> {
  static void write(Writer& out, const std::string& value);
  static std::string read(Reader& in);
};

template <class Rep, class Period>
struct Codec<std::chrono::duration<Rep, Period>> {
  using T = std::chrono::duration<Rep, Period>;
  static void write(Writer& out, T value) { out.write(value.count()); }
  static T read(Reader& in) { return T(in.read<Rep>()); }
};

template <class T>
struct Codec<std::optional<T>> {
  static void write(Writer& out, const std::optional<T>& value) {
    out.write(value.has_value());
    if (value) out.write(*value);
  }
  static std::optional<T> read(Reader& in) {
    return in.read<bool>() ? std::optional<T>(in.read<T>()) : std::nullopt;
  }
};

template <class A, class B>
struct Codec<std::pair<A, B>> {
  static void write(Writer& out, const std::pair<A, B>& value) {
    out.write(value.first);
    out.write(value.second);
  }
  static std::pair<A, B> read(Reader& in) { return {in.read<A>(), in.read<B>()}; }
};

template <class... Ts>
struct Codec<std::variant<Ts...>> {
  using T = std::variant<Ts...>;
  static void write(Writer& out, const T& value) {
    out.write(static_cast<std::uint8_t>(value.index()));
    std::visit([&](const auto& held) { out.write(held); }, value);
  }
  static T read(Reader& in) {
    constexpr std::array<T (*)(Reader&), sizeof...(Ts)> readers{&read_as<Ts>...};
    const auto index = in.read<std::uint8_t>();
    Reader::expect(index < readers.size(), "an alternative that does not exist");
    return readers[index](in);
  }
  template <class Held>
  static T read_as(Reader& in) {
    return T(in.read<Held>());
  }
};

template <class T, std::size_t N>
struct Codec<std::array<T, N>> {
  static void write(Writer& out, const std::array<T, N>& value) {
    for (const T& item : value) out.write(item);
  }
  static std::array<T, N> read(Reader& in) {
    std::array<T, N> value{};
    for (T& item : value) item = in.read<T>();
    return value;
  }
};

template <class T>
struct Codec<std::vector<T>> {
  static void write(Writer& out, const std::vector<T>& value) {
    out.write<std::uint64_t>(value.size());
    if constexpr (Scalar<T>) {
      out.write_bytes(value.data(), value.size() * sizeof(T));
    } else {
      for (const T& item : value) out.write(item);
    }
  }
  static std::vector<T> read(Reader& in) {
    std::vector<T> value;
    if constexpr (Scalar<T>) {
      value.resize(in.read_count(sizeof(T)));
      in.read_bytes(value.data(), value.size() * sizeof(T));
    } else {
      for (auto left = in.read_count(); left > 0; --left) value.push_back(in.read<T>());
    }
    return value;
  }
};

template <class K, class V>
struct Codec<std::map<K, V>> {
  static void write(Writer& out, const std::map<K, V>& value) {
    out.write<std::uint64_t>(value.size());
    for (const auto& [key, item] : value) {
      out.write(key);
      out.write(item);
    }
  }
  static std::map<K, V> read(Reader& in) {
    std::map<K, V> value;
    for (auto left = in.read_count(); left > 0; --left) value.insert(in.read<std::pair<K, V>>());
    return value;
  }
};

}  // namespace wire
}  // namespace stretto
