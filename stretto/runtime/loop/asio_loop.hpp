// The real-time loop, on Boost.Asio. It sleeps when it has nothing to do. One thread at a time runs
// it: usually its own, but a thread that would otherwise only wait for it may run it inline. That
// saves waking the loop's thread and being woken by it (see inline_progress.hpp).
#pragma once

#include <memory>
#include <string>

#include "stretto/runtime/loop.hpp"

namespace boost::asio {
class io_context;
}

namespace stretto::detail::inline runtime {

/// A transport that moves only while it is polled. The thread that runs the loop calls it.
class Poller {
 public:
  virtual ~Poller() = default;

  /// Does a bounded amount of work. False if there was none.
  virtual bool poll() = 0;
  /// Whether transfers are under way.
  virtual bool is_busy() const = 0;
  /// Called on the loop's own thread before it sleeps. Arranges for a descriptor or a timer to wake
  /// the loop when there is more to do. Returns false if there is more already.
  virtual bool arm() = 0;
};

class AsioLoop final : public Loop {
 public:
  AsioLoop();
  ~AsioLoop() override;

  /// Runs the loop on the calling thread until stop().
  void run();
  /// The same, even if it has been stopped before.
  void run_again();
  /// Runs the loop on a thread of its own, which takes none of the process's signals.
  void start(const std::string& thread_name);
  /// Any thread. Called from outside the loop, it also joins the thread that start() made. After
  /// that, what belongs to the loop may be destroyed from the caller's thread.
  void stop();

  /// For transports, which put their descriptors in the loop.
  boost::asio::io_context& context();
  /// A loop has at most one poller. Set it, and set it back to null, while the loop does not run.
  void set_poller(Poller* poller);

  /// Any thread. Lets waiting threads run the loop inline. Allow that only if no work cares which
  /// thread runs it, and no handler on context() touches anything that work does.
  void allow_inline_progress(bool allows);
  bool allows_inline_progress() const;
  /// Runs the loop on the calling thread until `is_done`, or until it has been idle for a moment.
  /// The loop's own thread then carries on, but may take up to 1 ms to notice a new message.
  void run_inline(const std::function<bool()>& is_done) noexcept;
  /// Any thread. Has the loop's own thread look for work.
  void wake();

  TimePoint now() const override;
  bool is_current() const override;
  bool is_running() const override;
  void post(std::function<void()> work) override;
  Timer call_at(TimePoint when, std::function<void()> work) override;
  void offload(std::function<void()> work) override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stretto::detail::inline runtime
