// Lets Stretto's own classes travel although their members are private. Such a class has a default
// constructor, and a `wire_fields()` that ties its members. Naming them by a structured binding of
// *this makes it a compile error to leave one out.
#pragma once

#include <set>
#include <tuple>

#include "stretto/runtime/wire.hpp"

namespace stretto::wire {

template <class T>
  requires requires(T value) { value.wire_fields(); }
struct Codec<T> {
  static void write(Writer& out, const T& value) {
    std::apply([&](const auto&... field) { (out.write(field), ...); },
               const_cast<T&>(value).wire_fields());
  }
  static T read(Reader& in) {
    T value;
    std::apply([&]<class... Fields>(Fields&... field) { ((field = in.read<Fields>()), ...); },
               value.wire_fields());
    return value;
  }
};

template <class T>
struct Codec<std::set<T>> {
  static void write(Writer& out, const std::set<T>& value) {
    out.write(std::vector<T>(value.begin(), value.end()));
  }
  static std::set<T> read(Reader& in) {
    const auto items = in.read<std::vector<T>>();
    return {items.begin(), items.end()};
  }
};

}  // namespace stretto::wire
