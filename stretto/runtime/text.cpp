#include "stretto/runtime/text.hpp"

#include <algorithm>

#include <boost/nowide/utf/utf.hpp>
#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail {

std::string_view utf8_text(std::string_view bytes, std::string_view origin,
                           std::size_t checked_bytes) {
  namespace utf = boost::nowide::utf;
  constexpr utf::code_point byte_order_mark = 0xfeff;
  const char* const end = bytes.data() + bytes.size();
  const char* const checked = bytes.data() + std::min(checked_bytes, bytes.size());
  const char* start = bytes.data();
  for (const char* next = start; next < checked;) {
    const char* const at = next;
    const utf::code_point letter = utf::utf_traits<char>::decode(next, end);
    if (letter == byte_order_mark && at == bytes.data()) start = next;
    if (letter != 0 && utf::is_valid_codepoint(letter)) continue;
    throw UsageError(fmt::format(
        "{}:{}: byte {:#04x} is not UTF-8 text; save the file as UTF-8, not UTF-16 or Latin-1",
        origin, 1 + std::count(start, at, '\n'), static_cast<unsigned char>(*at)));
  }
  return {start, end};
}

}  // namespace stretto::detail
