// Starting processes, and making sure that none is left. No shell is ever involved.
#pragma once

#include <optional>
#include <span>

#include <sys/types.h>

#include "stretto/launch/exit_status.hpp"
#include "stretto/launch/job.hpp"
#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline launch {

struct Pipe {
  Descriptor read_end;
  Descriptor write_end;
};

Pipe make_pipe();
Descriptor open_null();

struct SpawnOptions {
  /// These become the child's standard input, output and error.
  std::array<int, 3> streams{};
  /// The child gets this signal if the calling thread ends first.
  int orphan_signal = 0;
  /// The child starts with these signals ignored and blocked.
  std::span<const int> muted;
};

/// Its variables, and those of this process that it does not set, each as NAME=VALUE.
std::vector<std::string> environment_for(const Command& command);

/// Starts the command in a session of its own, with every other signal at its default, and returns
/// its process id. Throws UsageError if the program cannot be run.
pid_t spawn(const Command& command, const SpawnOptions& options);

/// Runs the command in place of this process. Throws UsageError if the program cannot be run.
[[noreturn]] void replace_process(const Command& command);

struct Reaped {
  pid_t process = 0;
  Exit exit;
};

/// Reaps that child, or any if `process` is -1, provided that it has ended. If it was killed,
/// the private System V segments that it made and nobody uses go with it.
std::optional<Reaped> reap(pid_t process);

/// Children that have ended but have not been reaped count too.
bool has_children(const std::set<pid_t>& spared = {});
/// Whether that process is a child which has not ended.
bool is_running(pid_t child);

/// From now on, descendants whose parent dies become this process's children, where
/// kill_descendants() finds them. Call it before this process has any children.
void adopt_orphans();

/// Kills and reaps every descendant but the `spared` children and theirs, and removes what they
/// leave in /dev/shm. A process that is stuck in a driver may never die, so it gives up after
/// `patience`.
void kill_descendants(Duration patience = std::chrono::seconds(5),
                      const std::set<pid_t>& spared = {});

}  // namespace stretto::detail::inline launch
