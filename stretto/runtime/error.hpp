// What Stretto throws. A message says who, what happened, and what to do.
#pragma once

#include <exception>
#include <source_location>
#include <stdexcept>
#include <string>

namespace stretto {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The call or one of its inputs is wrong. The command exits with status 2 on these.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A wait reached its deadline.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// Another rank failed or can no longer be reached: a consequence, never the first cause.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// Thrown by a handler to fail one request without failing its actor.
class Refusal : public Error {
 public:
  using Error::Error;
};

namespace detail::inline runtime {

std::string message_of(const std::exception_ptr& error);

template <class E>
bool is_a(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const E&) {
    return true;
  } catch (...) {
    return false;
  }
}

/// Aborts if an invariant of Stretto's own is broken. Bad input throws instead.
void invariant(bool holds, const char* what,
               std::source_location where = std::source_location::current());

}  // namespace detail::inline runtime
}  // namespace stretto
