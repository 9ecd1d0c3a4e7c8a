// A job whose launcher has left its terminal. Each has a folder that only its owner can enter,
// under $XDG_STATE_HOME/stretto/HOST, with its output, its status, and at last its exit status. The
// launcher holds a lock on `lock` for as long as it lives, which also tells its process id.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

namespace stretto::detail::inline apps {

class DetachedJob {
 public:
  /// Throws UsageError if this user has started no such job on this host.
  static DetachedJob named(const std::string& name);
  /// Oldest first.
  static std::vector<DetachedJob> all();
  /// Calls `run` in a new process, which returns what that gives. This process exits once the ranks
  /// have been started, having printed the job's name, or with the job's failure if that is sooner.
  static int start(const std::function<int(const DetachedJob&)>& run);

  std::string name() const { return folder_.filename(); }
  std::filesystem::path output_file() const { return folder_ / "output"; }
  std::filesystem::path status_file() const { return folder_ / "status"; }
  /// Nothing once it has ended.
  std::optional<pid_t> launcher() const;
  /// Nothing while it runs, or if its launcher was killed.
  std::optional<int> exit_status() const;

 private:
  explicit DetachedJob(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[noreturn]] void see_off(pid_t launcher) const;

  std::filesystem::path folder_;
};

}  // namespace stretto::detail::inline apps
