// Plays a TaskOrder in virtual time, and from that places the transfers among the tasks.
//
// Every rank's program is a part of one order of all tasks and transfers. So it cannot deadlock,
// even if each call blocks until its peer makes it. That covers the collectives of data and tensor
// ranks too: they are made inside tasks, by ranks that run one and the same program.
#pragma once

#include <map>
#include <vector>

#include "stretto/strategies/pipeline/schedules.hpp"

namespace stretto::detail::inline strategies {

/// A whole backward pass takes `backward + weights`.
struct StageCost {
  double forward = 1;
  double backward = 1;
  double weights = 1;
};

struct Interval {
  double begin = 0;
  double end = 0;
};

struct Timetable {
  std::map<Task, Interval> tasks;
  double length = 0;
};

/// Times the tasks, given each stage's cost and free transfers. Throws if the order deadlocks.
Timetable time_tasks(const TaskOrder& order, const std::vector<StageCost>& costs);

struct StageAction {
  enum class Verb { compute, send, receive };
  Verb verb = Verb::compute;
  /// For a transfer, the task that consumes it.
  Task task;
};

using StageProgram = std::vector<StageAction>;

/// Returns each rank's program, already checked.
std::vector<StageProgram> write_programs(const TaskOrder& order);

/// Throws, naming who waits for what, unless the programs run to their ends on a transport that
/// buffers nothing, with each task's input there before it starts.
void check_programs(const TaskOrder& order, const std::vector<StageProgram>& programs);

}  // namespace stretto::detail::inline strategies
