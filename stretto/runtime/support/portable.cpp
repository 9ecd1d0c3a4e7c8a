#include "stretto/runtime/portable.hpp"

#include <fmt/format.h>

namespace stretto::detail::inline runtime {

void expect_value(bool holds, std::string_view wanted) {
  if (!holds) throw Refusal(fmt::format("C++ expects {} here, and got something else", wanted));
}

std::size_t read_length(ValueTag tag, wire::Reader& in) {
  expect_value(tag == ValueTag::list || tag == ValueTag::tuple, "a list or a tuple");
  return in.read_count();
}

void Portable<std::string>::write(wire::Writer& out, const std::string& value) {
  out.write(ValueTag::text);
  out.write(value);
}

std::string Portable<std::string>::read(ValueTag tag, wire::Reader& in) {
  expect_value(tag == ValueTag::text, "a string");
  return in.read<std::string>();
}

}  // namespace stretto::detail::inline runtime
