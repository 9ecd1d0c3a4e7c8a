#include "stretto/runtime/loop/asio_loop.hpp"

#include <atomic>
#include <csignal>
#include <mutex>
#include <optional>
#include <thread>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <pthread.h>

#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/runtime/loop/poll_budget.hpp"
#include "stretto/runtime/loop/run_queue.hpp"
#include "stretto/runtime/loop/short_time_slices.hpp"

namespace stretto::detail::inline runtime {
namespace asio = boost::asio;
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t worker_threads = 2;
/// Then the poller has its turn.
constexpr int work_per_turn = 32;
/// Reading the clock takes longer than an empty turn.
constexpr int turns_per_reading = 8;
/// A busy loop looks at its timers and descriptors this often, since that takes a system call.
constexpr Duration look_interval = 100us;
/// A stand-in that finds nothing to do first yields its core, and then gives up.
constexpr Duration idle_before_yielding = 5us;
constexpr Duration idle_before_leaving = 100us;
/// Stand-ins come in series. Between two, the loop's thread rests unarmed for up to this long, so
/// that the next one's messages do not wake it.
constexpr Duration rest = 1ms;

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

// A thread inherits its maker's mask, so those made under this one leave signals to the user's.
// Faults stay open: a blocked one would end the process without running its crash handler.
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

struct PendingCall {
  asio::steady_timer timer;
  std::function<void()> work;
};

}  // namespace

struct AsioLoop::State {
  bool turn(bool is_stand_in = false) {
    // Asked once the work is there, since whoever posted it may have just shut stand-ins out.
    const auto may_run = [&] { return !is_stopped && (!is_stand_in || admits_stand_ins); };
    int count = 0;
    for (; count < work_per_turn && !queue.empty() && may_run(); ++count) queue.take()();
    return (poller && may_run() && poller->poll()) || count > 0;
  }

  bool must_leave() const { return is_stopped || has_stand_in; }

  /// True if something came.
  bool watch_liveness(TimePoint since) {
    if (!poller || !poll_budget.is_worthwhile() || poller->is_busy()) return false;
    while (!must_leave() && Clock::now() < since + PollBudget::length) {
      for (int turns = 0; turns < turns_per_reading; ++turns) {
        if (!turn()) continue;
        poll_budget.paid();
        return true;
      }
    }
    poll_budget.was_in_vain();
    return false;
  }

  /// The loop's own thread works until it is idle and armed (true), or must leave.
  bool serve() {
    TimePoint last_look = Clock::now();
    poll_budget.slept(last_look - idle_since, queue.empty());
    while (!must_leave()) {
      const bool has_moved = turn();
      idle_since = Clock::now();
      if (idle_since - last_look > look_interval) {
        context.poll();
        last_look = idle_since;
      } else if (!has_moved && !watch_liveness(idle_since) && (!poller || poller->arm())) {
        if (queue.empty()) return true;
      }
    }
    return false;
  }

  /// First, since dropping the handlers of the others may post.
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
  std::atomic<bool> admits_stand_ins = false;
  std::atomic<bool> has_stand_in = false;
  std::atomic<bool> is_resting = false;
};

AsioLoop::AsioLoop() : state_(std::make_unique<State>()) {}

AsioLoop::~AsioLoop() { stop(); }

void AsioLoop::run() {
  const Running here(this);
  state_->is_running = true;
  while (!state_->is_stopped) {
    bool is_armed = false;
    if (const std::unique_lock loop_lock(state_->loop_lock, std::try_to_lock); loop_lock) {
      state_->is_resting = false;
      is_armed = state_->serve();
    }
    if (!is_armed) state_->is_resting = true;
    if (!state_->queue.fall_asleep()) continue;
    is_armed ? state_->context.run_one() : state_->context.run_one_for(rest);
    state_->queue.wake_up();
  }
  state_->is_running = false;
}

void AsioLoop::stand_in(const std::function<bool()>& is_done) noexcept {
  if (state_->has_stand_in.exchange(true)) return start_agent();
  bool can_wait = false;
  {
    const std::scoped_lock loop_lock(state_->loop_lock);
    const Running here(this);
    TimePoint idle_since = Clock::now();
    while (!is_done() && !state_->is_stopped && state_->admits_stand_ins) {
      const bool has_moved = state_->turn(/*is_stand_in=*/true);
      const TimePoint now = Clock::now();
      if (has_moved) idle_since = now;
      if (now - idle_since > idle_before_leaving) break;
      if (now - idle_since > idle_before_yielding) std::this_thread::yield();
    }
    can_wait = is_done() && state_->is_resting && !(state_->poller && state_->poller->is_busy());
    can_wait = can_wait && state_->queue.empty();
    state_->has_stand_in = false;
  }
  if (!can_wait) start_agent();
}

void AsioLoop::start_agent() {
  if (state_->queue.start_agent() && !state_->is_stopped) asio::post(state_->context, [] {});
}

void AsioLoop::set_poller(Poller* poller) { state_->poller = poller; }

void AsioLoop::admit_stand_ins(bool admits) { state_->admits_stand_ins = admits; }

bool AsioLoop::admits_stand_ins() const { return state_->admits_stand_ins; }

void AsioLoop::start(const std::string& thread_name) {
  const SignalsBlocked blocked;
  state_->is_running = true;  // Now, since the thread may take a while to start.
  state_->thread = std::thread([this] {
    take_short_turns();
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

asio::io_context& AsioLoop::context() { return state_->context; }

TimePoint AsioLoop::now() const { return std::chrono::steady_clock::now(); }

bool AsioLoop::is_current() const { return running == this; }

bool AsioLoop::is_running() const { return state_->is_running; }

void AsioLoop::post(std::function<void()> work) {
  state_->queue.push(std::move(work));
  if (!is_current() && !InlineProgress::takes_charge(*this)) start_agent();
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
