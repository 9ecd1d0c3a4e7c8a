#include "stretto/runtime/error.hpp"

#include <cstdio>
#include <cstdlib>

#include <fmt/format.h>

namespace stretto::detail::inline runtime {

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& exception) {
    return exception.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

void invariant(bool holds, const char* what, std::source_location where) {
  if (holds) return;
  fmt::print(stderr, "stretto: a bug at {}:{}: expected that {}\n", where.file_name(), where.line(),
             what);
  std::abort();
}

}  // namespace stretto::detail::inline runtime
