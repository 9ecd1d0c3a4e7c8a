// The real-time loop, on Boost.Asio. It sleeps when it has nothing to do.
#pragma once

#include <memory>
#include <string>

#include "stretto/runtime/loop.hpp"

namespace boost::asio {
class io_context;
}

namespace stretto::detail {

class AsioLoop final : public Loop {
 public:
  AsioLoop();
  ~AsioLoop() override;

  /// Runs the loop on the calling thread until stop().
  void run();
  /// Runs the loop on a thread of its own, which takes none of the process's signals.
  void start(const std::string& thread_name);
  /// Any thread. Called from outside the loop, it also joins the thread that start() made. After
  /// that, what belongs to the loop may be destroyed from the caller's thread.
  void stop();

  /// For transports, which put their descriptors in the loop.
  boost::asio::io_context& context();

  TimePoint now() const override;
  bool is_current() const override;
  void post(std::function<void()> work) override;
  Timer call_at(TimePoint when, std::function<void()> work) override;
  void offload(std::function<void()> work) override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stretto::detail
