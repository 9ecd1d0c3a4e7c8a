#include "stretto/runtime/asio_loop.hpp"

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

namespace stretto::detail {
namespace asio = boost::asio;
namespace {

constexpr std::size_t worker_threads = 2;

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
  // No hint that it has one thread: with one, Asio lets other threads' posts overtake the loop's.
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> busy{context.get_executor()};
  std::thread thread;
  // Most ranks never offload, so the threads are made on first use.
  std::once_flag workers_made;
  std::optional<asio::thread_pool> workers;
};

AsioLoop::AsioLoop() : state_(std::make_unique<State>()) {}

AsioLoop::~AsioLoop() { stop(); }

void AsioLoop::run() { state_->context.run(); }

void AsioLoop::start(const std::string& thread_name) {
  const SignalsBlocked blocked;
  state_->thread = std::thread([this] { run(); });
  constexpr std::size_t longest_name = 15;
  pthread_setname_np(state_->thread.native_handle(), thread_name.substr(0, longest_name).c_str());
}

void AsioLoop::stop() {
  state_->context.stop();
  if (!is_current() && state_->thread.joinable()) state_->thread.join();
}

asio::io_context& AsioLoop::context() { return state_->context; }

TimePoint AsioLoop::now() const { return std::chrono::steady_clock::now(); }

bool AsioLoop::is_current() const {
  return state_->context.get_executor().running_in_this_thread();
}

void AsioLoop::post(std::function<void()> work) { asio::post(state_->context, std::move(work)); }

Timer AsioLoop::call_at(TimePoint when, std::function<void()> work) {
  auto call = std::make_shared<PendingCall>(
      PendingCall{asio::steady_timer(state_->context, when), std::move(work)});
  // Asio may have queued the handler already when the timer is dropped, hence the weak pointer.
  call->timer.async_wait([weak = std::weak_ptr(call)](const boost::system::error_code& error) {
    if (auto alive = weak.lock(); alive && !error) alive->work();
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

}  // namespace stretto::detail
