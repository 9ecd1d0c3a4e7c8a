#include "stretto/runtime/loop/asio_loop.hpp"

#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/runtime/loop/poll_budget.hpp"
#include "stretto/runtime/loop/run_queue.hpp"

namespace stretto::detail::inline runtime {
namespace asio = boost::asio;
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t worker_threads = 2;
/// After this many posted items, the poller has its turn.
constexpr int work_per_turn = 32;
/// While spinning, the clock is read only this often, since that takes longer than an empty turn.
constexpr int turns_per_reading = 8;
/// A busy loop looks at its timers and descriptors this often, since that takes a system call.
constexpr Duration look_interval = 100us;
/// A thread that runs the loop inline and finds nothing to do first yields its core, then leaves.
constexpr Duration idle_before_yielding = 5us;
constexpr Duration idle_before_leaving = 100us;
/// Inline runs come in series. Between two, the loop's own thread sleeps for up to this long
/// without arming the poller, so that the messages of the next run do not wake it.
constexpr Duration unarmed_sleep = 1ms;

thread_local const void* running = nullptr;

class Running {
 public:
  explicit Running(const void* loop) : outer_(std::exchange(running, loop)) {}
  ~Running() { running = outer_; }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;

 private:
  const void* outer_;
};

// A new thread inherits its maker's signal mask, so threads made while this lives leave signals to
// the user's thread. Faults stay unblocked, or one would end the process without running its crash
// handler.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

 private:
  sigset_t before_{};
};

// The first version of the kernel's struct, which glibc declares only from 2.41.
struct Scheduling {
  std::uint32_t bytes = sizeof(Scheduling);
  std::uint32_t policy = 0;
  std::uint64_t flags = 0;
  std::int32_t nice = 0;
  std::uint32_t priority = 0;
  std::uint64_t slice_nanoseconds = 0;
  std::uint64_t deadline_nanoseconds = 0;
  std::uint64_t period_nanoseconds = 0;
};

// The loop shares cores with compute, and has a little to do at a time. This asks the kernel to run
// the calling thread as soon as it wakes, in short time slices, rather than after another thread's
// slice of some milliseconds. Its share of the CPU stays the same. It needs no privilege, and does
// nothing before Linux 6.12.
void request_short_time_slices() {
  Scheduling own;
  if (syscall(SYS_sched_getattr, 0, &own, sizeof own, 0) != 0 || own.policy != SCHED_OTHER) return;
  own.slice_nanoseconds = 300'000;
  syscall(SYS_sched_setattr, 0, &own, 0);
}

struct PendingCall {
  asio::steady_timer timer;
  std::function<void()> work;
};

}  // namespace

struct AsioLoop::State {
  bool turn(bool is_inline = false) {
    // Checked after the work has arrived, since whoever posted it may have just forbidden inline
    // runs.
    const auto may_run = [&] { return !is_stopped && (!is_inline || allows_inline_progress); };
    int count = 0;
    for (; count < work_per_turn && !queue.empty() && may_run(); ++count) queue.take()();
    return (poller && may_run() && poller->poll()) || count > 0;
  }

  bool must_leave() const { return is_stopped || is_run_inline; }

  /// Keeps polling for a moment, if that has been paying off. True if any work came.
  bool spin(TimePoint since) {
    if (!poller || !poll_budget.is_worthwhile() || poller->is_busy()) return false;
    while (!must_leave() && Clock::now() < since + PollBudget::length) {
      for (int turns = 0; turns < turns_per_reading; ++turns) {
        if (!turn()) continue;
        poll_budget.note_hit();
        return true;
      }
    }
    poll_budget.note_miss();
    return false;
  }

  /// Runs on the loop's own thread. Returns true once the loop is idle and the poller armed, or
  /// false if the loop has stopped or another thread wants to run it inline.
  bool run_until_idle() {
    TimePoint last_look = Clock::now();
    poll_budget.slept(last_look - idle_since, queue.empty());
    while (!must_leave()) {
      const bool has_moved = turn();
      idle_since = Clock::now();
      if (idle_since - last_look > look_interval) {
        context.poll();
        last_look = idle_since;
      } else if (!has_moved && !spin(idle_since) && (!poller || poller->arm())) {
        if (queue.empty()) return true;
      }
    }
    return false;
  }

  /// It is declared first and so destroyed last, since destroying the handlers below may post.
  RunQueue queue;
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> busy{context.get_executor()};
  std::thread thread;
  // Most ranks never offload, so the threads are made on first use.
  std::once_flag workers_made;
  std::optional<asio::thread_pool> workers;

  /// Held by the thread that runs the loop.
  std::mutex loop_lock;
  Poller* poller = nullptr;
  PollBudget poll_budget;
  TimePoint idle_since;
  std::atomic<bool> is_running = false;
  std::atomic<bool> is_stopped = false;
  std::atomic<bool> allows_inline_progress = false;
  std::atomic<bool> is_run_inline = false;
  std::atomic<bool> sleeps_unarmed = false;
};

AsioLoop::AsioLoop() : state_(std::make_unique<State>()) {}

AsioLoop::~AsioLoop() { stop(); }

void AsioLoop::run() {
  const Running here(this);
  state_->is_running = true;
  while (!state_->is_stopped) {
    bool is_armed = false;
    if (const std::unique_lock loop_lock(state_->loop_lock, std::try_to_lock); loop_lock) {
      state_->sleeps_unarmed = false;
      is_armed = state_->run_until_idle();
    }
    if (!is_armed) state_->sleeps_unarmed = true;
    if (!state_->queue.fall_asleep()) continue;
    is_armed ? state_->context.run_one() : state_->context.run_one_for(unarmed_sleep);
    state_->queue.wake_up();
  }
  state_->is_running = false;
}

void AsioLoop::run_inline(const std::function<bool()>& is_done) noexcept {
  if (state_->is_run_inline.exchange(true)) return wake();
  bool can_wait = false;
  {
    const std::scoped_lock loop_lock(state_->loop_lock);
    const Running here(this);
    TimePoint idle_since = Clock::now();
    while (!is_done() && !state_->is_stopped && state_->allows_inline_progress) {
      const bool has_moved = state_->turn(/*is_inline=*/true);
      const TimePoint now = Clock::now();
      if (has_moved) idle_since = now;
      if (now - idle_since > idle_before_leaving) break;
      if (now - idle_since > idle_before_yielding) std::this_thread::yield();
    }
    can_wait =
        is_done() && state_->sleeps_unarmed && !(state_->poller && state_->poller->is_busy());
    can_wait = can_wait && state_->queue.empty();
    state_->is_run_inline = false;
  }
  if (!can_wait) wake();
}

void AsioLoop::wake() {
  if (state_->queue.wake() && !state_->is_stopped) asio::post(state_->context, [] {});
}

void AsioLoop::set_poller(Poller* poller) { state_->poller = poller; }

void AsioLoop::allow_inline_progress(bool allows) { state_->allows_inline_progress = allows; }

bool AsioLoop::allows_inline_progress() const { return state_->allows_inline_progress; }

void AsioLoop::start(const std::string& thread_name) {
  const SignalsBlocked blocked;
  state_->is_running = true;  // Now, since the thread may take a while to start.
  state_->thread = std::thread([this] {
    request_short_time_slices();
    run();
  });
  constexpr std::size_t longest_name = 15;
  pthread_setname_np(state_->thread.native_handle(), thread_name.substr(0, longest_name).c_str());
}

void AsioLoop::stop() {
  state_->is_stopped = true;
  state_->context.stop();
  if (!is_current() && state_->thread.joinable()) state_->thread.join();
}

void AsioLoop::run_again() {
  state_->is_stopped = false;
  state_->context.restart();
  run();
}

asio::io_context& AsioLoop::context() { return state_->context; }

TimePoint AsioLoop::now() const { return std::chrono::steady_clock::now(); }

bool AsioLoop::is_current() const { return running == this; }

bool AsioLoop::is_running() const { return state_->is_running; }

void AsioLoop::post(std::function<void()> work) {
  state_->queue.push(std::move(work));
  if (!is_current() && !InlineProgress::defers_wake(*this)) wake();
}

Timer AsioLoop::call_at(TimePoint when, std::function<void()> work) {
  assert_on_loop();
  auto call = std::make_shared<PendingCall>(
      PendingCall{asio::steady_timer(state_->context, when), std::move(work)});
  // The timer may be dropped once it has fired, hence the weak pointer.
  call->timer.async_wait(
      [this, weak = std::weak_ptr(call)](const boost::system::error_code& error) {
        if (error) return;
        post([weak] {
          if (const auto alive = weak.lock()) alive->work();
        });
      });
  return Timer(std::move(call));
}

void AsioLoop::offload(std::function<void()> work) {
  std::call_once(state_->workers_made, [this] {
    const SignalsBlocked blocked;
    state_->workers.emplace(worker_threads);
  });
  asio::post(*state_->workers, std::move(work));
}

}  // namespace stretto::detail::inline runtime
