// Starts the processes of a host's ranks. For a Python program that may be restarted, it keeps a
// spare process beside each rank, which has imported what that rank has, and waits to become the
// next. sitecustomize.py is the other half of this, and says when a spare is safe to use.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include <sys/types.h>

#include "stretto/launch/job.hpp"
#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline actors {

struct StartedProcess {
  pid_t id = 0;
  Descriptor out;
  Descriptor err;
};

class WarmStarts {
 public:
  explicit WarmStarts(Loop& loop) : loop_(loop) {}

  /// Throws UsageError if the program cannot be run.
  StartedProcess start(const Command& command);
  /// The spares, which are children of this process.
  std::set<pid_t> spares() const;
  /// Ends them, until the next start.
  void dismiss() { slots_.clear(); }

 private:
  struct Spare {
    StartedProcess process;
    /// It gets its variables here. If this closes with none, it exits.
    Descriptor input;
    Descriptor journal;
  };
  struct Slot {
    Command command;
    /// Where the rank notes its imports, and the size of that at the last look.
    Descriptor journal;
    off_t journal_bytes = 0;
    std::optional<Spare> spare;
    Timer next_look;
  };

  /// With the variables that make Python load the hook, and tell that of these journals.
  Command with_hook(Command command, const Descriptor& own, const Descriptor* to_replay = nullptr);
  /// Starts the spare once the rank has come to the end of its imports.
  void look_at(Slot& slot);

  Loop& loop_;
  Descriptor hook_;
  /// By LOCAL_RANK.
  std::map<std::string, Slot> slots_;
};

}  // namespace stretto::detail::inline actors
