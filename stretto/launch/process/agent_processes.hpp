// The launcher's children: for each host, the process that carries its agent. That is ssh, srun or
// the agent itself. None outlives this object, nor this process, but to finish a rescue.
#pragma once

#include <list>

#include "stretto/launch/exit_status.hpp"
#include "stretto/launch/job.hpp"
#include "stretto/launch/process/rescue_report.hpp"
#include "stretto/launch/rendezvous/agent_config.hpp"
#include "stretto/runtime/scope.hpp"

namespace stretto::detail::inline launch {

class AgentProcesses {
 public:
  /// Is told what each host's process writes to its standard error, and how it ends.
  struct Observer {
    std::function<void(int host, std::string bytes)> on_stderr;
    std::function<void(int host, Exit exit)> on_exit;
  };

  AgentProcesses(AsioLoop& loop, Observer observer)
      : loop_(loop), observer_(std::move(observer)), scope_(loop) {}
  ~AgentProcesses() { dismiss(false, {}); }

  /// Does not wait for the agent. Throws UsageError if the command cannot be run.
  void start(int host, const Command& command, const AgentConfig& agent_config);
  /// Call it on SIGCHLD.
  void collect();
  /// Dismisses the agents, and waits for them. Unless the job has succeeded, they first rescue its
  /// snapshot, for which they get `patience`. Returns what they have said of that.
  std::vector<RescueReport> dismiss(bool has_succeeded, Duration patience);

 private:
  struct AgentProcess {
    AgentProcess(AsioLoop& loop, int host, pid_t process, Descriptor input, Descriptor errors)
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

  Future<> listen(AgentProcess& agent);
  /// Takes one piece, keeps its notices, and returns what read() did. `rest` gains all else.
  ssize_t hear(AgentProcess& agent, std::string& rest);
  /// The same, but passes the rest on.
  ssize_t relay(AgentProcess& agent);
  /// To all but those that are rescuing, unless `spares_rescuers` is false.
  void signal(int number, bool spares_rescuers = true);
  void wait_while(const std::function<bool(const AgentProcess&)>& is_awaited, Duration patience);

  AsioLoop& loop_;
  Observer observer_;
  std::list<AgentProcess> processes_;
  std::vector<RescueReport> reports_;
  Scope scope_;
};

}  // namespace stretto::detail::inline launch
