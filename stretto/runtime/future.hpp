// A result that comes later. An actor awaits it with co_await; any other thread calls get().
// It is settled exactly once, and a promise that is dropped settles it with an error, so no
// waiter is left behind.
#pragma once

#include <atomic>
#include <condition_variable>
#include <coroutine>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>
#include <variant>
#include <vector>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/types.hpp"

namespace stretto {

template <class T = void>
class Future;
template <class T = void>
class Promise;

namespace detail::inline runtime {

class Scope;

/// What a Promise and its Futures share.
class FutureState {
 public:
  bool settled() const { return settled_.load(std::memory_order_acquire); }
  /// Valid once settled.
  const std::exception_ptr& error() const { return error_; }

  /// Takes the right to settle. Only the first caller gets true.
  bool claim() { return !claimed_.exchange(true); }
  void settle(std::exception_ptr error);
  void abandon();

  void subscribe(std::function<void()> callback);
  /// False if it has not settled in that time.
  bool wait(Duration timeout = Duration::max());

 private:
  std::atomic<bool> claimed_ = false;
  std::atomic<bool> settled_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::function<void()>> callbacks_;
};

template <class T>
using Stored = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

template <class T>
struct FutureStateOf : FutureState {
  std::optional<Stored<T>> value;
};

/// Ties a coroutine to the scope that it started in: it resumes there, and dies with it.
class Frame {
 public:
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;

  std::suspend_never initial_suspend() const noexcept { return {}; }
  std::suspend_never final_suspend() const noexcept { return {}; }
  void resume_after(FutureState& awaited);

 protected:
  Frame();
  ~Frame();
  void begin(std::coroutine_handle<> handle, std::shared_ptr<FutureState> state);

  std::exception_ptr error_;
  std::shared_ptr<FutureState> state_;

 private:
  Scope* scope_;
  std::list<std::coroutine_handle<>>::iterator place_;
};

template <class T>
struct ReturningFrame : Frame {
  void return_value(T value) { static_cast<FutureStateOf<T>&>(*state_).value = std::move(value); }
};

template <>
struct ReturningFrame<void> : Frame {
  void return_void() { static_cast<FutureStateOf<void>&>(*state_).value.emplace(); }
};

template <class T>
struct Unwrap {
  using Type = T;
};
template <class T>
struct Unwrap<Future<T>> {
  using Type = T;
};

/// What `F(Args...)` yields, whether at once or through a future.
template <class F, class... Args>
using Yield = typename Unwrap<std::invoke_result_t<F, Args...>>::Type;

}  // namespace detail::inline runtime

/// Copies share one result. A default-constructed `Future<>` is ready.
///
/// A function that returns a Future may be a coroutine. It starts at once, must be called from an
/// actor, and is destroyed if that actor stops first.
template <class T>
class Future {
 public:
  Future()
    requires std::is_void_v<T>
  = default;

  bool ready() const { return !state_ || state_->settled(); }

  /// Blocks until ready, then returns the value or throws the error. An actor may call it only on
  /// a future that is ready.
  T get() const {
    if (state_) {
      state_->wait();
      if (state_->error()) std::rethrow_exception(state_->error());
    }
    if constexpr (!std::is_void_v<T>) return *state_->value;
  }

  /// Blocks until ready, or for `timeout`. True if it is ready. An actor may not call it.
  bool wait_for(Duration timeout) const { return !state_ || state_->wait(timeout); }

  /// The error of a ready future, or null.
  std::exception_ptr error() const { return state_ && ready() ? state_->error() : nullptr; }

  /// Calls `callback` once ready: now, or on the thread that settles it. It must not throw.
  void on_ready(std::function<void()> callback) const {
    state_ ? state_->subscribe(std::move(callback)) : callback();
  }

  /// The future of `next(value)`, which runs as on_ready's callback does. Errors pass through.
  template <class F>
  auto then(F next) const {
    auto step = [self = *this, next = std::move(next)]() mutable {
      if constexpr (std::is_void_v<T>) {
        self.get();
        return next();
      } else {
        return next(self.get());
      }
    };
    Promise<detail::Yield<decltype(step)>> promise;
    on_ready([promise, step = std::move(step)]() mutable { promise.fulfil_with(step); });
    return promise.future();
  }

  /// Settles when this does, without the value.
  Future<> done() const {
    return then([](const auto&...) {});
  }

  class promise_type : public detail::ReturningFrame<T> {
   public:
    Future get_return_object() {
      auto state = std::make_shared<detail::FutureStateOf<T>>();
      this->begin(std::coroutine_handle<promise_type>::from_promise(*this), state);
      return Future(std::move(state));
    }
    void unhandled_exception() { this->error_ = std::current_exception(); }
  };

  bool await_ready() const { return ready(); }
  template <class P>
  void await_suspend(std::coroutine_handle<P> waiter) const {
    waiter.promise().resume_after(*state_);
  }
  T await_resume() const { return get(); }

 private:
  friend class Promise<T>;
  explicit Future(std::shared_ptr<detail::FutureStateOf<T>> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::FutureStateOf<T>> state_;
};

/// Settles a Future, from any thread. Copies share it, and only the first attempt counts.
template <class T>
class Promise {
 public:
  Future<T> future() const { return Future<T>(shared_->state); }

  void fulfil(detail::Stored<T> value = {}) const {
    auto state = shared_->state;  // A callback may destroy this promise.
    if (!state->claim()) return;
    state->value = std::move(value);
    state->settle(nullptr);
  }

  void fail(std::exception_ptr error) const {
    auto state = shared_->state;
    if (state->claim()) state->settle(std::move(error));
  }

  /// Settles with what `work` returns, throws, or later yields through a future.
  template <class F>
  void fulfil_with(F&& work) const {
    using Result = std::invoke_result_t<F>;
    try {
      if constexpr (std::is_same_v<Result, Future<T>>) {
        Future<T> result = work();
        result.on_ready([self = *this, result] { self.fulfil_with([&] { return result.get(); }); });
      } else if constexpr (std::is_void_v<Result>) {
        work();
        fulfil();
      } else {
        fulfil(work());
      }
    } catch (...) {
      fail(std::current_exception());
    }
  }

 private:
  struct Shared {
    std::shared_ptr<detail::FutureStateOf<T>> state = std::make_shared<detail::FutureStateOf<T>>();
    ~Shared() { state->abandon(); }
  };
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

template <class T>
Future<T> make_ready_future(T value) {
  Promise<T> promise;
  promise.fulfil(std::move(value));
  return promise.future();
}

/// Ready when all are, or as soon as one fails.
Future<> when_all(const std::vector<Future<>>& futures);

}  // namespace stretto
