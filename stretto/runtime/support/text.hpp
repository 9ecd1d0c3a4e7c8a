// The one rule for text that users write: it is UTF-8, with or without a byte order mark. No other
// encoding is looked for or tried. `stretto tokenize` has the same rule from Python's "utf-8-sig".
#pragma once

#include <string_view>

namespace stretto::detail::inline runtime {

/// The text without its mark. A NUL or a byte that is not UTF-8 throws a UsageError that names
/// `origin` and the line.
std::string_view utf8_text(std::string_view bytes, std::string_view origin);
/// For bytes that are not to be decoded.
std::string_view without_byte_order_mark(std::string_view bytes);

}  // namespace stretto::detail::inline runtime
