// A job that has left its terminal, as one host knows it. Each of its hosts has a folder that only
// the job's owner can enter, $XDG_STATE_HOME/stretto/HOST/JOB:
//
//   lock            is locked by a coordinator on this host, which also tells its process id
//   output, status  are what a coordinator on this host has written
//   exit            is the job's exit status, from the coordinator that saw it end
//   agents          is locked by each agent on this host
//   ended           is the exit status too, as an agent has heard it
//   hosts           says how to reach the job's other hosts
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "apps/launcher/launcher.hpp"

namespace stretto::detail::inline apps {

class DetachedJob {
 public:
  /// Gives the job's status, or nothing if it goes on elsewhere.
  using Coordinate = std::function<std::optional<int>()>;

  /// Throws UsageError if no such job of this user has been on this host.
  static DetachedJob named(const std::string& name);
  /// Creates its folder if need be.
  static DetachedJob on_this_host(const std::string& name);
  /// Oldest first.
  static std::vector<DetachedJob> all();
  /// Calls `run` in a new process, as coordinate() does. This process exits once the ranks have
  /// been started, having printed the job's name, or with the job's failure if that is sooner.
  static int start(const std::function<std::optional<int>(const DetachedJob&)>& run);

  /// Calls `run` with the lock held, and with this process's output in the job's.
  std::optional<int> coordinate(const Coordinate& run) const;
  /// An agent holds the result for as long as it lives.
  Descriptor mark_agent() const;
  /// These two are no reason to fail a job, and so never throw.
  void note_hosts(const JobPlan& plan, const std::vector<Host>& hosts) const;
  void note_end(int status) const;

  std::string name() const { return folder_.filename(); }
  std::filesystem::path output_file() const { return folder_ / "output"; }
  std::filesystem::path status_file() const { return folder_ / "status"; }
  std::optional<pid_t> coordinator() const;
  bool has_agent() const;
  std::optional<int> exit_status() const;
  std::optional<int> heard_status() const;
  std::vector<Host> other_hosts() const;
  /// The command that runs `stretto` on one of them.
  Command on_host(const Host& host, std::vector<std::string> arguments) const;

 private:
  explicit DetachedJob(std::filesystem::path folder) : folder_(std::move(folder)) {}
  Descriptor open_file(const char* name) const;
  void note(const char* name, const std::string& text) const;
  [[noreturn]] void see_off(pid_t launcher) const;

  std::filesystem::path folder_;
};

}  // namespace stretto::detail::inline apps
