// The launcher's children: for each host, the process that carries its agent. That is ssh, srun or
// the agent itself. None outlives this object, nor this process.
#pragma once

#include <list>

#include "stretto/actors/process/briefing.hpp"
#include "stretto/actors/protocol.hpp"
#include "stretto/runtime/scope.hpp"

namespace stretto::detail {

class Carriers {
 public:
  /// The coordinator hears what each carrier writes to its standard error, and how it ends.
  Carriers(AsioLoop& loop, ActorRef<control::ToCoordinator> coordinator)
      : loop_(loop), coordinator_(std::move(coordinator)), scope_(loop) {}
  /// Dismisses the agents, and waits for them.
  ~Carriers();

  /// Does not wait for the agent. Throws UsageError if the command cannot be run.
  void start(int host, const Command& command, const Briefing& briefing);
  /// Call it on SIGCHLD.
  void collect();

 private:
  struct Carrier {
    Carrier(AsioLoop& loop, int host, pid_t process, Descriptor input, Descriptor errors)
        : host(host), process(process), input(std::move(input)), errors(loop, std::move(errors)) {}

    int host;
    /// 0 once collected.
    pid_t process;
    Descriptor input;
    Watched errors;
  };

  Future<> listen(Carrier& carrier);
  /// Passes on one piece, and returns what read() did.
  ssize_t relay(Carrier& carrier);
  void signal(int number);
  void wait_for_all(Duration patience);

  AsioLoop& loop_;
  ActorRef<control::ToCoordinator> coordinator_;
  std::list<Carrier> carriers_;
  Scope scope_;
};

}  // namespace stretto::detail
