// The half of a Python actor that lives on the loop. It never takes the GIL: it puts each message
// into an Inbox, whose descriptor wakes the actor's own thread. A message counts against the
// mailbox until that thread has finished it.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <variant>

#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/strategies/strategy.hpp"

namespace stretto::python {

/// What the loop has for a thread of Python's.
struct Delivered {
  struct Message {
    Rank sender = 0;
    detail::Packet call;
    std::optional<Promise<detail::Payload>> reply;
  };
  struct PeerLost {
    Rank peer = 0;
    std::string reason;
  };
  struct Stop {};
  /// Nothing follows it.
  struct Closed {};
  /// A future that Python awaits has settled.
  struct Settled {
    std::uint64_t token = 0;
  };

  std::variant<Message, PeerLost, Stop, Closed, Settled, GradientExchange, WeightGather,
               WeightUpdate>
      what;
  /// An injected fault, which is raised in place of the handler's work.
  std::exception_ptr fault;
  Promise<> done;
};

/// Any thread may use it.
class Inbox {
 public:
  Inbox();

  /// It is readable while something waits.
  int descriptor() const { return wakeup_.number(); }
  void put(Delivered delivered);
  std::optional<Delivered> take();

  /// How many have been taken, if more wait.
  std::optional<std::uint64_t> backlog_after();
  /// That of the last message that was taken.
  std::string last_method();

 private:
  detail::Descriptor wakeup_;
  std::mutex mutex_;
  std::deque<Delivered> waiting_;
  std::uint64_t taken_ = 0;
  std::string last_method_;
};

/// Which of a Strategy's methods the class has of its own.
struct Overrides {
  bool reduce_gradient = false;
  bool gather_weights = false;
  bool after_update = false;
};

/// It names the actor in a warning if one handler keeps messages waiting for `patience`.
detail::ActorInstance make_python_actor(std::shared_ptr<Inbox> inbox, Overrides overrides,
                                        Duration patience);

}  // namespace stretto::python
