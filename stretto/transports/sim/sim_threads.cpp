#include "stretto/transports/sim/sim_threads.hpp"

#include <condition_variable>
#include <mutex>
#include <thread>

namespace stretto::detail::inline transports {

struct SimThreads::Fiber : std::enable_shared_from_this<Fiber> {
  void give_turn(bool to_fiber) {
    {
      const std::scoped_lock lock(mutex);
      has_turn = to_fiber;
    }
    changed.notify_one();
  }

  void await_turn(bool as_fiber) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return has_turn == as_fiber; });
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool has_turn = false;
  std::uint64_t resumptions = 0;
  Promise<> ended;
  std::jthread thread;
};

Thread SimThreads::start(std::function<void()> work) {
  if (is_dead_) throw Error("the process has been killed");
  std::erase_if(fibers_, [](const auto& each) { return !each->thread.joinable(); });
  Fiber& fiber = *fibers_.emplace_back(std::make_shared<Fiber>());
  fiber.thread = std::jthread([this, &fiber, work = std::move(work)]() mutable {
    fiber.await_turn(/*as_fiber=*/true);
    of_this_thread() = this;
    std::exchange(work, nullptr)();
    fiber.ended.fulfil();
    fiber.give_turn(/*to_fiber=*/false);
  });
  loop_.post(waker(fiber));
  return {nullptr, [ended = fiber.ended.future()](void* /*nothing*/) {
            try {
              if (of_this_thread()) ended.get();
            } catch (const Error&) {  // NOLINT(bugprone-empty-catch): unwind() has ended it first.
            }
          }};
}

std::function<void()> SimThreads::waker(Fiber& fiber) {
  return [this, weak = fiber.weak_from_this(), resumptions = fiber.resumptions] {
    const auto alive = weak.lock();
    if (alive && alive->resumptions == resumptions) resume(*alive);
  };
}

void SimThreads::resume(Fiber& fiber) {
  ++fiber.resumptions;
  last_activity_ = std::max(last_activity_, loop_.now());
  running_ = &fiber;
  swap_state_();
  fiber.give_turn(/*to_fiber=*/true);
  fiber.await_turn(/*as_fiber=*/false);
  swap_state_();
  if (fiber.ended.future().ready()) fiber.thread.join();
}

bool SimThreads::wait(FutureState& awaited, Duration timeout) {
  if (!is_dead_) {
    Fiber& fiber = *running_;
    awaited.subscribe([&loop = loop_, wake = waker(fiber)] { loop.post(wake); });
    Timer deadline;
    if (timeout != Duration::max()) {
      deadline = loop_.call_at(later(loop_.now(), timeout), waker(fiber));
      last_activity_ = std::max(last_activity_, later(loop_.now(), timeout));
    }
    fiber.give_turn(/*to_fiber=*/false);
    fiber.await_turn(/*as_fiber=*/true);
  }
  if (is_dead_) throw Error("the process has been killed");
  return awaited.settled();
}

// The newest goes first, since an older thread may own what a newer one uses.
void SimThreads::unwind() {
  is_dead_ = true;
  for (; !fibers_.empty(); fibers_.pop_back()) {
    if (fibers_.back()->thread.joinable()) resume(*fibers_.back());
  }
}

}  // namespace stretto::detail::inline transports
