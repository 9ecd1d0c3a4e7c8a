// The encoding of messages that name a `method`, which Python's actors and C++'s both read. Each
// value begins with a tag, so a reader need not know its type.
//
// A message is the method's name, a list of arguments, and a map of keyword arguments. In C++ the
// struct's fields are the arguments. A reply is one value, nothing, or what its handler raised.
#pragma once

#include <concepts>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/wire.hpp"

namespace stretto::detail::inline runtime {

/// A list, a tuple and a map go on with a count. `raised` has a text, and then one value. Only
/// Python reads `pickled`.
enum class ValueTag : std::uint8_t {
  none,
  boolean,
  integer,
  real,
  text,
  list,
  tuple,
  map,
  tensor,
  pickled,
  raised
};

/// Throws Refusal unless `holds`. `wanted` is as in "a number".
void expect_value(bool holds, std::string_view wanted);
/// Reads the beginning of a list or a tuple.
std::size_t read_length(ValueTag tag, wire::Reader& in);

/// `read` gets the tag that the caller has read. A struct is a tuple of its fields.
template <class T>
struct Portable;

template <class T>
T read_portable(wire::Reader& in) {
  return Portable<T>::read(in.read<ValueTag>(), in);
}

template <class T>
struct Portable {
  static_assert(std::is_aggregate_v<T>,
                "a message with a `method` holds only numbers, strings, tensors, and optionals, "
                "vectors, maps and structs of those");

  static void write(wire::Writer& out, const T& value) {
    out.write(ValueTag::tuple);
    out.write<std::uint64_t>(boost::pfr::tuple_size_v<T>);
    boost::pfr::for_each_field(
        value, [&]<class Field>(const Field& field) { Portable<Field>::write(out, field); });
  }
  static T read(ValueTag tag, wire::Reader& in) {
    constexpr std::size_t count = boost::pfr::tuple_size_v<T>;
    expect_value(read_length(tag, in) == count, std::to_string(count) + " values");
    T value{};
    boost::pfr::for_each_field(
        value, [&]<class Field>(Field& field) { field = read_portable<Field>(in); });
    return value;
  }
};

template <>
struct Portable<bool> {
  static void write(wire::Writer& out, bool value) {
    out.write(std::pair(ValueTag::boolean, value));
  }
  static bool read(ValueTag tag, wire::Reader& in) {
    expect_value(tag == ValueTag::boolean, "a bool");
    return in.read<bool>();
  }
};

template <std::integral T>
struct Portable<T> {
  static void write(wire::Writer& out, T value) {
    expect_value(std::in_range<std::int64_t>(value), "a whole number of 63 bits");
    out.write(std::pair(ValueTag::integer, static_cast<std::int64_t>(value)));
  }
  static T read(ValueTag tag, wire::Reader& in) {
    expect_value(tag == ValueTag::integer, "a whole number");
    const auto value = in.read<std::int64_t>();
    expect_value(std::in_range<T>(value), "a whole number that fits its field");
    return static_cast<T>(value);
  }
};

template <std::floating_point T>
struct Portable<T> {
  static void write(wire::Writer& out, double value) {
    out.write(std::pair(ValueTag::real, value));
  }
  static T read(ValueTag tag, wire::Reader& in) {
    if (tag == ValueTag::integer) return static_cast<T>(in.read<std::int64_t>());
    expect_value(tag == ValueTag::real, "a number");
    return static_cast<T>(in.read<double>());
  }
};

template <>
struct Portable<std::string> {
  static void write(wire::Writer& out, const std::string& value);
  static std::string read(ValueTag tag, wire::Reader& in);
};

template <class T>
struct Portable<std::optional<T>> {
  static void write(wire::Writer& out, const std::optional<T>& value) {
    value ? Portable<T>::write(out, *value) : out.write(ValueTag::none);
  }
  static std::optional<T> read(ValueTag tag, wire::Reader& in) {
    return tag == ValueTag::none ? std::nullopt : std::optional(Portable<T>::read(tag, in));
  }
};

template <class T>
struct Portable<std::vector<T>> {
  static void write(wire::Writer& out, const std::vector<T>& value) {
    out.write(std::pair<ValueTag, std::uint64_t>(ValueTag::list, value.size()));
    for (const T& item : value) Portable<T>::write(out, item);
  }
  static std::vector<T> read(ValueTag tag, wire::Reader& in) {
    std::vector<T> value;
    for (auto left = read_length(tag, in); left > 0; --left) value.push_back(read_portable<T>(in));
    return value;
  }
};

template <class K, class V>
struct Portable<std::map<K, V>> {
  static void write(wire::Writer& out, const std::map<K, V>& value) {
    out.write(std::pair<ValueTag, std::uint64_t>(ValueTag::map, value.size()));
    for (const auto& [key, item] : value) {
      Portable<K>::write(out, key);
      Portable<V>::write(out, item);
    }
  }
  static std::map<K, V> read(ValueTag tag, wire::Reader& in) {
    expect_value(tag == ValueTag::map, "a dict");
    std::map<K, V> value;
    for (auto left = in.read_count(); left > 0; --left) {
      K key = read_portable<K>(in);
      value.emplace(std::move(key), read_portable<V>(in));
    }
    return value;
  }
};

template <class M>
Packet write_call(const M& message) {
  Packet packet;
  wire::Writer out(&packet);
  out.write(std::string(M::method));
  Portable<M>::write(out, message);
  Portable<std::map<std::string, bool>>::write(out, {});
  return packet;
}

template <class M>
M read_call(const Packet& packet) try {
  wire::Reader in(packet);
  in.read<std::string>();
  M message = read_portable<M>(in);
  expect_value(in.read<ValueTag>() == ValueTag::map && in.read_count() == 0, "no keywords");
  return message;
} catch (const Refusal& refusal) {
  throw Refusal(std::string(M::method) + ": " + refusal.what());
}

template <class T>
Packet write_reply(const T& value) {
  Packet packet;
  wire::Writer out(&packet);
  Portable<T>::write(out, value);
  return packet;
}

/// What the handler raised is thrown as a Refusal.
template <class T>
T read_reply(const Packet& packet) {
  wire::Reader in(packet);
  const ValueTag tag = packet.bytes.empty() ? ValueTag::none : in.read<ValueTag>();
  if (tag == ValueTag::raised) throw Refusal(in.read<std::string>());
  if constexpr (!std::is_void_v<T>) return Portable<T>::read(tag, in);
}

}  // namespace stretto::detail::inline runtime
