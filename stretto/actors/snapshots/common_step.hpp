// Engines on subsets of a job's ranks may depend on each other, as those of local SGD do, so their
// checkpointers must resume from the same step. This actor, which runs beside the coordinator, has
// them save at the same steps and keep a checkpoint that all of them have. The engines may also be
// independent, so no checkpointer ever waits for another to take a step, and one that falls too far
// behind is left out.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

constexpr const char* common_step_name = "common step";

/// Identifies a checkpointer. Its first rank sends all its messages.
struct CheckpointerId {
  int restarts = 0;
  /// How many checkpointers that process has had before this one.
  int ordinal = 0;
  Rank rank = 0;
};

struct AgreedStep {
  /// Nothing if the checkpointer is to resume from its own newest step.
  std::optional<std::int64_t> step;
  /// Shown to the user, unless it is empty.
  std::string warning;
};

/// Sent when a checkpointer restores. It is answered once its peers have made their offers too, or
/// have timed out.
struct OfferSteps {
  CheckpointerId checkpointer;
  /// The steps that it could resume from.
  std::vector<std::int64_t> steps;
  /// The checkpointers that it has saved beside in an earlier job.
  std::vector<Rank> peers;
  /// The value of DueSaves::on_all_disks at that save.
  std::int64_t was_on_all_disks = 0;
  std::int64_t every_steps = 0;
  using Reply = AgreedStep;
};

/// The saves that a checkpointer asks for after a step, or is told to make.
struct Saves {
  bool snapshot = false;
  bool checkpoint = false;
  /// The job's status, if it is to stop.
  int stop = 0;
};

struct DueSaves {
  Saves saves;
  /// All the other checkpointers that have a folder.
  std::vector<Rank> peers;
  /// The step of the newest checkpoint of the checkpointer that is furthest behind.
  std::int64_t on_all_disks = 0;
};

/// Sent after every step, and answered at once.
struct ReachStep {
  CheckpointerId checkpointer;
  std::int64_t step = 0;
  Saves wanted;
  /// The step of its last finished snapshot. Nothing if it takes none.
  std::optional<std::int64_t> in_memory;
  /// The step of its last checkpoint. Nothing if it has no folder.
  std::optional<std::int64_t> on_disk;
  using Reply = DueSaves;
};

class CommonStep : public Actor {
 public:
  using Accepts = Messages<OfferSteps, ReachStep>;

  /// `timeout` is how long a checkpointer is waited for.
  explicit CommonStep(Duration timeout) : timeout_(timeout) {}

  Future<AgreedStep> handle(OfferSteps offer);
  DueSaves handle(const ReachStep& reach);

 private:
  struct Member {
    std::set<std::int64_t> offered;
    std::int64_t every_steps = 0;
    ReachStep last;
    /// It has missed a planned save, and is left out of plans until its next message.
    bool is_absent = false;
  };

  /// A save that all checkpointers are to make after the same step.
  struct PlannedSave {
    std::int64_t step = 0;
    TimePoint made;
    int status = 0;
    std::set<Rank> told;
  };

  /// The checkpointers that have the same ordinal.
  struct CheckpointerGroup {
    std::map<Rank, Member> members;
    std::map<Rank, Promise<>> offers;
    std::optional<PlannedSave> snapshot;
    std::optional<PlannedSave> checkpoint;
    std::optional<PlannedSave> stop;
    /// All have the same interval, and none has missed a planned save.
    bool is_aligned = true;
  };

  /// Throws Refusal for a checkpointer from before the last restart.
  CheckpointerGroup& group_of(const CheckpointerId& checkpointer);
  /// Returns whether the sender is to make the planned save now. A new plan is made if `is_wanted`,
  /// once `has_done` holds for all members or the last plan has timed out.
  bool advance_plan(CheckpointerGroup& group, std::optional<PlannedSave>& plan,
                    const ReachStep& reach, bool is_wanted, Duration timeout,
                    const std::function<bool(const Member&, const PlannedSave&)>& has_done);

  Duration timeout_;
  int restarts_ = 0;
  std::map<int, CheckpointerGroup> groups_;
  /// For each ordinal, the members of its group before a restart, provided that they stayed
  /// aligned.
  std::map<int, std::set<Rank>> aligned_before_;
};

}  // namespace stretto::detail::inline actors
