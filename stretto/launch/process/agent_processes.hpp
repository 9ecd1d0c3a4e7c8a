// The launcher's children: for each host, the process that carries its agent. That is ssh, srun or
// the agent itself. None outlives this object, nor this process, but to finish a rescue.
#pragma once

#include <list>

#include "stretto/launch/exit_status.hpp"
#include "stretto/launch/job.hpp"
#include "stretto/launch/process/rescue_report.hpp"
#include "stretto/launch/rendezvous/agent_config.hpp"
#include "stretto/runtime/scope.hpp"

namespace stretto::detail {

class Carriers {
 public:
  /// Is told what each host's process writes to its standard error, and how it ends.
  struct Observer {
    std::function<void(int host, std::string bytes)> on_stderr;
    std::function<void(int host, Exit exit)> on_exit;
  };

  Carriers(AsioLoop& loop, Observer observer)
      : loop_(loop), observer_(std::move(observer)), scope_(loop) {}
  ~Carriers() { dismiss(false, {}); }

  /// Does not wait for the agent. Throws UsageError if the command cannot be run.
  void start(int host, const Command& command, const Briefing& briefing);
  /// Call it on SIGCHLD.
  void collect();
  /// Dismisses the agents, and waits for them. Unless the job has succeeded, they first rescue its
  /// snapshot, for which they get `patience`. Returns what they have said of that.
  std::vector<RescueNotice> dismiss(bool has_succeeded, Duration patience);

 private:
  struct Carrier {
    Carrier(AsioLoop& loop, int host, pid_t process, Descriptor input, Descriptor errors)
        : host(host), process(process), input(std::move(input)), errors(loop, std::move(errors)) {}

    int host;
    /// 0 once collected.
    pid_t process;
    Descriptor input;
    Watched errors;
    /// It was killed, and its agent's other process may still write to `errors`.
    bool has_survivor = false;
    bool is_rescuing = false;

    bool is_running() const { return process != 0 || has_survivor; }
  };

  Future<> listen(Carrier& carrier);
  /// Takes one piece, keeps its notices, and returns what read() did. `rest` gains all else.
  ssize_t hear(Carrier& carrier, std::string& rest);
  /// The same, but passes the rest on.
  ssize_t relay(Carrier& carrier);
  /// To all but those that are rescuing, unless `spares_rescuers` is false.
  void signal(int number, bool spares_rescuers = true);
  void wait_while(const std::function<bool(const Carrier&)>& is_awaited, Duration patience);

  AsioLoop& loop_;
  Observer observer_;
  std::list<Carrier> carriers_;
  std::vector<RescueNotice> notices_;
  Scope scope_;
};

}  // namespace stretto::detail
