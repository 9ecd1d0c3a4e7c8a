#include "stretto/training/checkpoints/stores/memory_store.hpp"

#include <fmt/format.h>

#include "stretto/actors/snapshots/regions.hpp"

namespace stretto::detail::inline training {
namespace {

// The memory is the agent's, and at most this much of it counts as the rank's at a time.
constexpr std::size_t most_touched_bytes = 4 << 20;

}  // namespace

template <class Call>
auto MemoryStore::on_loop(Call call) const {
  return WorldAccess::rank_context(world_)
      ->submit(
          [call, snapshots = snapshots_](Collectives& /*collectives*/) { return call(*snapshots); })
      .get();
}

MemoryStore::MemoryStore(World world, std::shared_ptr<Snapshots> snapshots,
                         const std::string& folder)
    : world_(std::move(world)), snapshots_(std::move(snapshots)) {
  on_loop([folder](Snapshots& each) {
    each.use_folder(folder);
    return Future<>();
  });
}

void MemoryStore::forget_after(std::int64_t step) const {
  on_loop([step](Snapshots& snapshots) {
    snapshots.forget_after(step);
    return Future<>();
  });
}

std::optional<Snapshot> MemoryStore::recover_up_to(std::int64_t step) const {
  return on_loop([step](Snapshots& snapshots) { return snapshots.recover_up_to(step); });
}

std::optional<std::string> MemoryStore::load(const Snapshot& snapshot,
                                             const SavedState& state) const {
  ShardSet shards{.name = fmt::format("the snapshot of step {}", snapshot.step),
                  .count = snapshot.files};
  shards.open = [&](int shard) {
    const Buffer& memory = snapshot.here.at(shard);
    const std::string_view bytes(memory.as<char>().data(), memory.bytes);
    return ShardFile{fmt::format("shard {} of {}", shard, shards.name), bytes.size(),
                     [this, bytes, memory](std::uint64_t offset, std::size_t count) {
                       std::string part(bytes.substr(offset, count));
                       if (bytes.size() > most_touched_bytes) snapshots_->release_pages(memory);
                       return part;
                     }};
  };
  for (const auto& [shard, memory] : snapshot.here) shards.here.push_back(shard);
  return load_state(world_, shards, state);
}

// A file starts on a page, and has the rest of its last page to itself.
void MemoryStore::pin(const Buffer& file) {
  Buffer pages = file;
  pages.bytes = (file.bytes + page_bytes - 1) / page_bytes * page_bytes;
  const auto overlaps = [&](const Buffer& old) {
    return std::less()(old.data, pages.data + pages.bytes) &&
           std::less()(pages.data, old.data + old.bytes);
  };
  if (std::ranges::any_of(pinned_, [&](const Buffer& old) {
        return old.data == pages.data && old.bytes == pages.bytes;
      })) {
    return;
  }
  std::erase_if(pinned_, overlaps);
  if (pinned_.size() == regions_per_rank) pinned_.pop_front();
  try {
    pinned_.push_back(WorldAccess::rank_context(world_)->runtime().device().pin(pages));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the copies are then only slower.
  }
}

std::optional<FileError> MemoryStore::save(StagedShard& staged_shard) {
  const std::optional<Buffer> memory = on_loop(
      [bytes = staged_shard.bytes()](Snapshots& snapshots) { return snapshots.begin(bytes); });
  if (!memory)
    return FileError("some host has too little memory to spare, or too low a `ulimit -f`", ENOMEM);
  // A GPU can copy all at once, so that the next update need not wait for the checksums.
  if (!world_.device().is_cpu()) {
    pin(*memory);
    staged_shard.stage_in(*memory);
  }
  std::size_t touched = 0;
  staged_shard.write(FaultPoint::snapshot, [&](std::uint64_t offset, std::string_view bytes) {
    char* const place = memory->as<char>().data() + offset;
    if (bytes.data() != place) bytes.copy(place, bytes.size());
    touched += bytes.size();
    if (touched < most_touched_bytes) return;
    snapshots_->release_pages(*memory);
    touched = 0;
  });
  on_loop([step = staged_shard.step()](Snapshots& snapshots) { return snapshots.commit(step); });
  return std::nullopt;
}

}  // namespace stretto::detail::inline training
