#include "stretto/runtime/future.hpp"

#include <thread>

#include <fmt/format.h>

#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/runtime/scope.hpp"
#include "stretto/runtime/threads.hpp"

namespace stretto {
namespace detail::inline runtime {

constexpr auto between_calls_to_embedder = std::chrono::milliseconds(100);

namespace {
thread_local int uninterrupted_scopes = 0;
}  // namespace

Uninterrupted::Uninterrupted() { ++uninterrupted_scopes; }
Uninterrupted::~Uninterrupted() { --uninterrupted_scopes; }
bool Uninterrupted::is_in_force() { return uninterrupted_scopes > 0; }

Scheduler*& Scheduler::of_this_thread() {
  thread_local Scheduler* scheduler = nullptr;
  return scheduler;
}

Thread start_thread(std::function<void()> work) {
  if (Scheduler* scheduler = Scheduler::of_this_thread()) return scheduler->start(std::move(work));
  return std::make_shared<std::jthread>(std::move(work));
}

void sleep_for(Duration delay) {
  const Promise<> never;
  never.future().wait_for(delay);
}

void FutureState::settle(std::exception_ptr error) {
  std::vector<std::function<void()>> callbacks;
  {
    const std::scoped_lock lock(mutex_);
    error_ = std::move(error);
    settled_.store(true, std::memory_order_release);
    callbacks.swap(callbacks_);
  }
  changed_.notify_all();
  for (const auto& callback : callbacks) callback();
}

void FutureState::abandon() {
  if (claim()) settle(std::make_exception_ptr(Error("the work was dropped before it was done")));
}

void FutureState::subscribe(std::function<void()> callback) {
  {
    const std::scoped_lock lock(mutex_);
    if (!settled()) {
      callbacks_.push_back(std::move(callback));
      return;
    }
  }
  callback();
}

bool FutureState::wait(Duration timeout) {
  if (settled()) return true;
  if (Scope::current()) {
    const std::string* actor = current_actor();
    throw UsageError(
        fmt::format("{} may not block its loop: co_await the future, or the call's _async form",
                    actor ? fmt::format("actor {:?}", *actor) : "an actor"));
  }
  if (Scheduler* scheduler = Scheduler::of_this_thread()) return scheduler->wait(*this, timeout);
  const auto now = &std::chrono::steady_clock::now;
  const TimePoint deadline = later(now(), timeout);
  InlineProgress::run_until([this] { return settled(); });
  std::unique_lock lock(mutex_);
  while (!changed_.wait_until(lock, std::min(deadline, now() + between_calls_to_embedder),
                              [this] { return settled(); })) {
    lock.unlock();
    if (!Uninterrupted::is_in_force()) embedder().while_waiting();
    if (now() >= deadline) return settled();
    lock.lock();
  }
  return true;
}

}  // namespace detail::inline runtime

Future<> when_all(const std::vector<Future<>>& futures) {
  if (futures.empty()) return {};
  const Promise<> all;
  auto left = std::make_shared<std::atomic<std::size_t>>(futures.size());
  for (const Future<>& future : futures) {
    future.on_ready([all, left, future] {
      if (future.error()) all.fail(future.error());
      if (--*left == 0) all.fulfil();
    });
  }
  return all.future();
}

}  // namespace stretto
