// The owner of work in progress on a loop. Every coroutine belongs to the scope that was current
// when it started, and cancelling the scope destroys them all, so nothing runs on after the object
// that it refers to. Each actor has one; so does any other object that starts coroutines.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "stretto/runtime/future.hpp"
#include "stretto/runtime/loop.hpp"

namespace stretto::detail::inline runtime {

/// Declare it last among its owner's members, so that it is destroyed first. Unless noted, use it
/// on the loop, or while the loop does not run. It asserts that.
class Scope {
 public:
  /// An actor's scope has its name, which must last as long as the loop runs.
  explicit Scope(Loop& loop, const std::string* actor = nullptr);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  /// The scope whose code this thread is running, or null.
  static Scope* current();

  Loop& loop() const { return loop_; }
  const std::string* actor() const { return actor_; }

  /// Calls `work` now, with this scope current. Throws the cause if it has been cancelled.
  template <class F>
  decltype(auto) run(F&& work) {
    if (cause_) std::rethrow_exception(cause_);
    const Activation activation(*this);
    return work();
  }

  /// A callback for any thread and any time: it posts `work` to this scope, unless cancelled.
  /// `work` must not throw.
  std::function<void()> bind(std::function<void()> work) const;
  /// Any thread.
  void post(std::function<void()> work) const;

  /// Any thread. Runs `work` in this scope and keeps it alive until it is done, so it may be a
  /// coroutine with captures. The future fails with the cause if the scope is cancelled first.
  template <class F>
  Future<Yield<F&>> submit(F work) const {
    Promise<Yield<F&>> promise;
    auto kept = std::make_shared<F>(std::move(work));
    promise.future().on_ready([kept] {});
    submit([promise, kept] { promise.fulfil_with(*kept); },
           [promise](std::exception_ptr cause) { promise.fail(std::move(cause)); });
    return promise.future();
  }

  /// Calls `work` in this scope after `delay`. `work` must not throw.
  Timer after(Duration delay, std::function<void()> work) const;
  /// Call it from a coroutine.
  Future<> sleep(Duration delay) const;

  /// Destroys every coroutine, failing its future with `cause`, and runs nothing more. Never call
  /// it from the scope's own code: post it to another.
  void cancel(std::exception_ptr cause);

 private:
  friend class Frame;
  struct SharedState;

  class Activation {
   public:
    explicit Activation(Scope& scope);
    ~Activation();
    Activation(const Activation&) = delete;
    Activation& operator=(const Activation&) = delete;

   private:
    Scope& scope_;
    Scope* outer_;
    const std::string* outer_actor_ = nullptr;
  };

  void submit(std::function<void()> work, std::function<void(std::exception_ptr)> refuse) const;

  Loop& loop_;
  const std::string* actor_;
  std::shared_ptr<SharedState> shared_;
  std::list<std::coroutine_handle<>> frames_;
  std::exception_ptr cause_;
  int activations_ = 0;
};

/// The name of the actor whose code this thread is running, or null.
const std::string* current_actor();
/// For a thread that runs one actor's code away from the loop, as Python's do.
void dedicate_thread_to(std::string actor);

}  // namespace stretto::detail::inline runtime
