// Hooks for an interpreter that embeds Stretto, which is how Python checks for Ctrl-C and keeps the
// rules of its GIL. A process has at most one embedder. A C++ program has these defaults.
#pragma once

#include <exception>
#include <memory>

namespace stretto::detail::inline runtime {

class Embedder {
 public:
  virtual ~Embedder() = default;

  /// Called now and then by a thread that is blocked on a Future. What it throws ends the wait.
  virtual void while_waiting() {}
  /// Lets go of the program's memory, on any thread. It must not block.
  virtual void release(std::shared_ptr<void> owner) { owner.reset(); }
  /// Frees what release() has put off. Called by a thread of the program, which may block.
  virtual void free_released() {}
  /// Throws an error of Stretto's in a form that autograd hands to the program whole.
  [[noreturn]] virtual void throw_through_autograd(const std::exception_ptr& error) {
    std::rethrow_exception(error);
  }
};

/// While one lives, this thread's waits do not call while_waiting(), which a destructor cannot let
/// throw. Such waits must be short.
class Uninterrupted {
 public:
  Uninterrupted();
  ~Uninterrupted();
  Uninterrupted(const Uninterrupted&) = delete;
  Uninterrupted& operator=(const Uninterrupted&) = delete;

  static bool is_in_force();
};

Embedder& embedder();
/// Call it before joining a job. The embedder is used until the process ends.
void embed_in(Embedder& interpreter);

/// Runs `work` from an autograd hook or node, so that what it throws reaches the program unchanged.
template <class Work>
auto under_autograd(const Work& work) {
  try {
    return work();
  } catch (...) {
    embedder().throw_through_autograd(std::current_exception());
    throw;
  }
}

}  // namespace stretto::detail::inline runtime
