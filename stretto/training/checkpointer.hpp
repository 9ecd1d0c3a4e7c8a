// Lets a trainer go on where it was: after a failure from a snapshot in memory, and in a later job
// from a checkpoint on disk. Either may be loaded on any layout.
//
//   stretto::Checkpointer checkpointer(engine, {.folder = "checkpoints", .every_steps = 1000});
//   for (auto step = checkpointer.restore(); step < steps; ++step) {
//     ...
//     engine.step();
//     if (!checkpointer.step()) return;  // asked to stop, and saved
//   }
//   checkpointer.save();
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "stretto/strategies/engine.hpp"

namespace stretto {

namespace detail::inline training {
struct CheckpointerAccess;
}

struct CheckpointEvent {
  /// `saving` comes before a checkpoint is begun, and `saved` some time after it is whole.
  /// `suspect` is a warning that a repeated microbatch has put all saves after `step` in doubt.
  enum class Kind { restored, saving, saved, warning, suspect };
  Kind kind = Kind::warning;
  std::int64_t step = 0;
  /// A checkpoint's path, "memory", or the warning.
  std::string text;
};

/// Every rank must give the same options.
struct CheckpointOptions {
  /// Where checkpoints are written. Hosts need not share it. Without a folder, there are only
  /// in-memory snapshots.
  std::filesystem::path folder;
  /// A checkpoint is due by either of these. 0 is never. With a folder and neither, one is due
  /// every 20 minutes.
  std::int64_t every_steps = 0;
  std::optional<std::chrono::duration<double>> every;
  int keep = 2;
  /// Save and stop in time for this, or for the end of the Slurm allocation if that comes first.
  std::optional<std::chrono::system_clock::time_point> deadline;
  /// Called on the first rank, inside the calls below. Without it, warnings go to standard error.
  std::function<void(const CheckpointEvent&)> report;
};

/// Every rank of the engine makes the same calls, right after the engine's steps. A process has one
/// at a time. With a folder, it catches SIGINT, SIGTERM and SIGUSR1 for as long as it lives, and
/// SIGHUP and SIGPIPE where they would kill the process.
class Checkpointer {
 public:
  /// Makes this rank's value from the values of all the ranks that saved, when their number differs
  /// from the present one.
  using Regroup = std::function<at::Tensor(const Tensors& saved)>;

  /// Throws UsageError if another job writes to the folder.
  Checkpointer(Engine& engine, const CheckpointOptions& options);
  /// Waits for a save that is under way.
  ~Checkpointer();
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  // These register more state to save. Call them before restore(). What is added must outlive the
  // checkpointer.

  void add(const std::string& name, Engine& engine);
  /// Each rank gets its own value back, and a new rank that of rank 0. A tensor may change shape.
  void add(const std::string& name, at::Tensor& value);
  void add(const std::string& name, std::int64_t& value);
  void add(const std::string& name, double& value);
  void add(const std::string& name, std::string& value);
  /// For a value of each rank's own. Without `regroup`, it takes the same number of ranks to load.
  void add_per_rank(const std::string& name, at::Tensor& value, Regroup regroup = {});

  /// Loads the newest whole snapshot or checkpoint, and returns how often step() had been called by
  /// then: 0 if there is none. Throws UsageError if there are checkpoints and none can be used. On
  /// a subset of the job's ranks, it waits up to 60 s for the checkpointers that it has saved
  /// beside.
  std::int64_t restore();
  /// Counts a step, and starts whatever save is due. A save waits for a step whose gradient was
  /// finite. False if the job must stop, for a signal or the deadline: the step is then on disk,
  /// and the program should return.
  [[nodiscard]] bool step();
  /// Returns once the last step is on disk, and throws if it cannot be put there. It waits a while
  /// for a disk that is full.
  void save();

 private:
  friend struct detail::CheckpointerAccess;
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto
