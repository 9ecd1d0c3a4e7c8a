// How all JSON is written, by nlohmann-json. A float reads back exactly, or is null if it is not
// finite. Bytes that are not UTF-8 become U+FFFD, so writing never throws.
//
// <nlohmann/json.hpp> is slow to compile, so only the source files that build a value include it.
#pragma once

#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace stretto::detail::inline runtime {

/// An object keeps its keys in the order in which they were added.
using Json = nlohmann::ordered_json;

/// With no white space.
std::string json_compact(const Json& value);
/// On one line, with a space after each colon and comma, and no final newline.
std::string json_line(const Json& value);
/// Indented, with a final newline.
std::string json_indented(const Json& value);

/// What is wrong with a text that did not parse, without the library's error code.
std::string_view json_error_text(const std::exception& error);

}  // namespace stretto::detail::inline runtime
