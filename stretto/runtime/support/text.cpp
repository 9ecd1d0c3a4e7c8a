#include "stretto/runtime/support/text.hpp"

#include <algorithm>

#include <boost/nowide/utf/utf.hpp>
#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline runtime {

std::string_view without_byte_order_mark(std::string_view bytes) {
  constexpr std::string_view mark = "\xef\xbb\xbf";
  return bytes.substr(bytes.starts_with(mark) ? mark.size() : 0);
}

std::string_view utf8_text(std::string_view bytes, std::string_view origin) {
  namespace utf = boost::nowide::utf;
  const char* const end = bytes.data() + bytes.size();
  const char* const start = bytes.data();
  for (const char* next = start; next < end;) {
    const char* const at = next;
    const utf::code_point code_point = utf::utf_traits<char>::decode(next, end);
    if (code_point != 0 && utf::is_valid_codepoint(code_point)) continue;
    throw UsageError(fmt::format(
        "{}:{}: byte {:#04x} is not UTF-8 text; save the file as UTF-8, not UTF-16 or Latin-1",
        origin, 1 + std::count(start, at, '\n'), static_cast<unsigned char>(*at)));
  }
  return without_byte_order_mark(bytes);
}

}  // namespace stretto::detail::inline runtime
