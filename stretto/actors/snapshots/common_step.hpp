// Engines on subsets of a job's ranks may depend on each other, as those of local SGD do, so their
// checkpointers must go back to one step. This actor, on the coordinator's node, has them save at
// the same steps and keep one that all have. None ever waits for another to step, since they may
// just as well be independent: one that falls too far behind is no longer waited for.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

constexpr const char* common_step_name = "common step";

/// One checkpointer, for which the first of its ranks speaks.
struct Saver {
  int restarts = 0;
  /// How many that process has had before.
  int turn = 0;
  Rank rank = 0;
};

struct AgreedStep {
  /// Nothing if it is to go on from its own newest.
  std::optional<std::int64_t> step;
  /// For the user, if it is not empty.
  std::string remark;
};

/// Answered once its peers have made theirs, or have taken too long.
struct OfferSteps {
  Saver saver;
  /// That it could go on from.
  std::vector<std::int64_t> steps;
  /// Those that it has saved beside in an earlier job.
  std::vector<Rank> peers;
  /// As DueSaves::on_all_disks was then.
  std::int64_t was_on_all_disks = 0;
  std::int64_t every_steps = 0;
  using Reply = AgreedStep;
};

/// What one would like to do after a step, or is to do.
struct Saves {
  bool snapshot = false;
  bool checkpoint = false;
  /// The job's status, if it is to stop.
  int stop = 0;
};

struct DueSaves {
  Saves saves;
  /// All the others that have a folder.
  std::vector<Rank> peers;
  /// The slowest has nothing later on disk.
  std::int64_t on_all_disks = 0;
};

/// Answered at once.
struct ReachStep {
  Saver saver;
  std::int64_t step = 0;
  Saves wanted;
  /// Of its last snapshot that has ended. Nothing if it takes none.
  std::optional<std::int64_t> in_memory;
  /// Nothing if it has no folder.
  std::optional<std::int64_t> on_disk;
  using Reply = DueSaves;
};

class CommonStep : public Actor {
 public:
  using Accepts = Messages<OfferSteps, ReachStep>;

  /// `patience` is how long one is waited for.
  explicit CommonStep(Duration patience) : patience_(patience) {}

  Future<AgreedStep> handle(OfferSteps offer);
  DueSaves handle(const ReachStep& reach);

 private:
  struct Member {
    std::set<std::int64_t> offered;
    std::int64_t every_steps = 0;
    ReachStep last;
    /// It has not been waited for since it last spoke.
    bool is_absent = false;
  };

  /// A save that all are to make after one step.
  struct Plan {
    std::int64_t step = 0;
    TimePoint made;
    int status = 0;
    std::set<Rank> told;
  };

  /// The checkpointers of one turn.
  struct PeerGroup {
    std::map<Rank, Member> members;
    std::map<Rank, Promise<>> offers;
    std::optional<Plan> snapshot;
    std::optional<Plan> checkpoint;
    std::optional<Plan> stop;
    /// All have one interval, and no plan has had to give up on anyone.
    bool is_in_step = true;
  };

  /// Refuses one of an earlier generation.
  PeerGroup& peer_group_of(const Saver& saver);
  /// Whether the plan is due now. Once `has_done` holds for all, or it is late, the next may be
  /// made.
  bool follow(PeerGroup& peer_group, std::optional<Plan>& plan, const ReachStep& reach,
              bool is_wanted, Duration patience,
              const std::function<bool(const Member&, const Plan&)>& has_done);

  Duration patience_;
  int restarts_ = 0;
  std::map<int, PeerGroup> peer_groups_;
  /// Of earlier generations: by turn, who they were, if they kept in step.
  std::map<int, std::set<Rank>> in_step_before_;
};

}  // namespace stretto::detail::inline actors
