// The launcher's children: for each host, the process that runs its agent, which is ssh, srun or
// the agent itself. None outlives this object or this process, except to finish a rescue, which
// saves a snapshot from memory to disk.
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
  ~AgentProcesses() { shut_down(false, {}); }

  /// Does not wait for the agent. Throws UsageError if the command cannot be run.
  void start(int host, const Command& command, const AgentConfig& agent_config);
  /// Call it on SIGCHLD.
  void collect();
  /// Tells the agents to exit, and waits for them. Unless the job has succeeded, they first rescue
  /// its snapshot, which may take up to `patience`. Returns their reports of the rescue.
  std::vector<RescueReport> shut_down(bool has_succeeded, Duration patience);

  /// Hangs up on the agents of a detached job, which go on without this process.
  void abandon();

 private:
  struct AgentProcess {
    AgentProcess(AsioLoop& loop, int host, pid_t process, Descriptor input, Descriptor errors)
        : host(host), process(process), input(std::move(input)), errors(loop, std::move(errors)) {}

    int host;
    /// It is 0 once the process has been reaped.
    pid_t process;
    Descriptor input;
    Watched errors;
    /// An agent is two processes. This one was killed, and the other may still write to `errors`.
    bool has_survivor = false;
    bool is_rescuing = false;
    /// `errors` has ended, and nothing waits on it.
    bool is_drained = false;

    bool is_running() const { return process != 0 || has_survivor; }
  };

  Future<> watch_stderr(AgentProcess& agent);
  /// Reads once from standard error, and returns what read() did. It keeps the rescue reports, and
  /// appends all other lines to `rest`.
  ssize_t read_stderr(AgentProcess& agent, std::string& rest);
  /// The same, but gives the other lines to the observer.
  ssize_t forward_stderr(AgentProcess& agent);
  /// Signals every agent. Those that are rescuing are left out if `spares_rescuers` is true.
  void signal(int number, bool spares_rescuers = true);
  void wait_while(const std::function<bool(const AgentProcess&)>& is_awaited, Duration patience);

  AsioLoop& loop_;
  Observer observer_;
  std::list<AgentProcess> processes_;
  std::vector<RescueReport> reports_;
  Scope scope_;
};

}  // namespace stretto::detail::inline launch
