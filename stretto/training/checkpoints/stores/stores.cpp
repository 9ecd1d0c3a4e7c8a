#include "stretto/training/checkpoints/stores/stores.hpp"

#include <fmt/ranges.h>

namespace stretto::detail::inline training {

Stores::Stores(const World& world, const CheckpointOptions& options, int ordinal) {
  RankRuntime& runtime = WorldAccess::rank_context(world)->runtime();
  recovers_from_memory = runtime.may_restart();
  if (!options.folder.empty()) disk.emplace(world, options.folder);
  if (!disk && !recovers_from_memory) return;
  if (auto snapshots = runtime.snapshots(WorldAccess::members(world)))
    memory.emplace(world, std::move(snapshots),
                   disk ? disk->folder().native() : std::to_string(ordinal));
}

std::vector<std::int64_t> Stores::steps() const {
  std::vector<std::int64_t> all = disk ? disk->steps() : std::vector<std::int64_t>{};
  for (std::int64_t up_to = INT64_MAX; memory && recovers_from_memory;) {
    const std::optional<Snapshot> snapshot = memory->recover_up_to(up_to);
    if (!snapshot) break;
    up_to = all.emplace_back(snapshot->step) - 1;
  }
  return all;
}

std::optional<Loaded> Stores::load_newest(const SavedState& state, std::int64_t up_to) const {
  std::vector<std::string> problems;
  const auto succeeds = [&](const std::optional<std::string>& problem) {
    if (problem) problems.push_back(*problem);
    return !problem;
  };
  std::optional<Snapshot> snapshot = memory ? memory->recover_up_to(up_to) : std::nullopt;
  if (!recovers_from_memory) snapshot.reset();
  const auto load_snapshot_from = [&](std::int64_t least) -> std::optional<Loaded> {
    if (!snapshot || snapshot->step < least) return std::nullopt;
    const Snapshot tried = *std::exchange(snapshot, std::nullopt);
    if (!succeeds(memory->load(tried, state))) return std::nullopt;
    return Loaded{tried.step, "memory", false, problems};
  };
  for (const std::int64_t step : disk ? disk->steps() : std::vector<std::int64_t>{}) {
    if (step > up_to) continue;
    if (auto loaded = load_snapshot_from(step + 1)) return loaded;
    if (succeeds(disk->load(step, state))) return Loaded{step, disk->path_of(step), true, problems};
  }
  if (auto loaded = load_snapshot_from(0); loaded || problems.empty()) return loaded;
  throw UsageError(
      fmt::format("there is no whole checkpoint: {}. Bring back the hosts or files that are "
                  "missing, or choose another folder",
                  fmt::join(problems, "; ")));
}

}  // namespace stretto::detail::inline training
