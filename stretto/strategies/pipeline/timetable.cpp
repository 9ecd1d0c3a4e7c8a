#include "stretto/strategies/pipeline/timetable.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <set>

#include <fmt/ranges.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline strategies {
namespace {

using Pass = Task::Pass;
using Verb = StageAction::Verb;

std::optional<Task> earlier_pass(const Task& task) {
  if (task.pass == Pass::forward) return std::nullopt;
  return Task{task.pass == Pass::weights ? Pass::backward : Pass::forward, task.stage,
              task.microbatch};
}

std::string describe(const StageAction& action) {
  constexpr std::array verbs{"", "to send to ", "to receive for "};
  return verbs[static_cast<int>(action.verb)] + describe(action.task);
}

// Lets each rank in turn go as far as it can. `advance` moves `next` on, or returns false.
template <class Item, class Advance>
void play(const std::vector<std::vector<Item>>& lists, Advance advance) {
  std::vector<std::size_t> next(lists.size());
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < std::ssize(lists); ++rank) {
      while (next[rank] < lists[rank].size() && advance(rank, next)) moved = true;
    }
  }
  std::vector<std::string> waits;
  for (std::size_t rank = 0; rank < lists.size(); ++rank) {
    if (next[rank] == lists[rank].size()) continue;
    waits.push_back(fmt::format("rank {} waits at {}", rank, describe(lists[rank][next[rank]])));
  }
  if (!waits.empty())
    throw Error(fmt::format("the schedule deadlocks: {}", fmt::join(waits, "; ")));
}

}  // namespace

Timetable time_tasks(const TaskOrder& order, const std::vector<StageCost>& costs) {
  Timetable table;
  std::vector<double> free_at(order.by_rank.size());
  play(order.by_rank, [&](int rank, std::vector<std::size_t>& next) {
    const Task& task = order.by_rank[rank][next[rank]];
    double begin = free_at[rank];
    for (const auto& needed : {order.source_of(task), earlier_pass(task)}) {
      if (!needed) continue;
      const auto done = table.tasks.find(*needed);
      if (done == table.tasks.end()) return false;
      begin = std::max(begin, done->second.end);
    }
    const StageCost& cost = costs[task.stage];
    const std::array by_pass{
        cost.forward, cost.backward + (order.splits_backward ? 0 : cost.weights), cost.weights};
    free_at[rank] = begin + by_pass[static_cast<int>(task.pass)];
    table.tasks[task] = {begin, free_at[rank]};
    table.length = std::max(table.length, free_at[rank]);
    ++next[rank];
    return true;
  });
  return table;
}

std::vector<StageProgram> write_programs(const TaskOrder& order) {
  // A transfer stands where its source ends, so that it travels while other tasks run.
  using Place = std::tuple<double, bool, Task>;
  std::vector<std::map<Place, StageAction>> placed(order.by_rank.size());
  const Timetable table = time_tasks(order, std::vector<StageCost>(order.stages));
  for (const auto& [task, interval] : table.tasks) {
    auto& own = placed[order.rank_of(task.stage)];
    own[{interval.begin, true, task}] = {Verb::compute, task};
    if (const auto source = order.source_of(task)) {
      const Place place{table.tasks.at(*source).end, false, task};
      placed[order.rank_of(source->stage)][place] = {Verb::send, task};
      own[place] = {Verb::receive, task};
    }
  }
  std::vector<StageProgram> programs(placed.size());
  for (std::size_t rank = 0; rank < placed.size(); ++rank) {
    for (const auto& [place, action] : placed[rank]) programs[rank].push_back(action);
  }
  check_programs(order, programs);
  return programs;
}

void check_programs(const TaskOrder& order, const std::vector<StageProgram>& programs) {
  std::set<Task> computed;
  std::set<Task> received;
  play(programs, [&](int rank, std::vector<std::size_t>& next) {
    const auto& [verb, task] = programs[rank][next[rank]];
    const auto source = order.source_of(task);
    if (verb == Verb::receive) return false;
    if (verb == Verb::send) {
      const int peer = order.rank_of(task.stage);
      if (!source || !computed.contains(*source) || next[peer] == programs[peer].size())
        return false;
      const StageAction& answer = programs[peer][next[peer]];
      if (answer.verb != Verb::receive || answer.task != task) return false;
      received.insert(task);
      ++next[peer];
    } else {
      const auto earlier = earlier_pass(task);
      if (source && !received.contains(task)) return false;
      if (earlier && !computed.contains(*earlier)) return false;
      computed.insert(task);
    }
    ++next[rank];
    return true;
  });
}

}  // namespace stretto::detail::inline strategies
