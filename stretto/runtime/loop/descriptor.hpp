// Open files, sockets and pipes: who closes them, and how a coroutine waits for them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "stretto/runtime/future.hpp"
#include "stretto/runtime/loop/asio_loop.hpp"

namespace stretto::detail::inline runtime {

/// What errno now means, in words.
std::string last_system_error();

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  /// Takes the result of a system call, and throws "cannot `what`: ..." if that failed.
  Descriptor(int number, std::string_view what);
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

/// Blocks until all is written. False if it cannot be, with errno set.
bool write_all(int descriptor, std::string_view bytes);

/// Blocks until it has that many bytes, or the input ends or fails.
std::string read_up_to(int descriptor, std::size_t bytes);

/// A descriptor that a loop watches. It is made non-blocking. Use it only on the loop's thread.
class Watched {
 public:
  Watched(AsioLoop& loop, Descriptor descriptor);
  ~Watched();

  int number() const;
  /// It may be ready early, so try to read, and wait again if there is nothing.
  Future<> readable();
  /// Ends every wait.
  void wake();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stretto::detail::inline runtime
