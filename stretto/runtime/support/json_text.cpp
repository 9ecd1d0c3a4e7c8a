#include "stretto/runtime/support/json_text.hpp"

#include <nlohmann/json.hpp>

namespace stretto::detail::inline runtime {
namespace {

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

std::string json_compact(const Json& value) { return dump(value, -1); }

// The library writes spaces only together with line breaks. A string never holds a raw one.
std::string json_line(const Json& value) {
  std::string line;
  for (const char letter : dump(value, 0)) {
    if (letter != '\n') {
      line += letter;
    } else if (line.ends_with(',')) {
      line += ' ';
    }
  }
  return line;
}

std::string json_indented(const Json& value) { return dump(value, 2) + '\n'; }

std::string_view json_error_text(const std::exception& error) {
  const std::string_view what = error.what();
  return what.substr(what.find("] ") + 2);
}

}  // namespace stretto::detail::inline runtime
