#include "stretto/training/checkpoints/memory_store.hpp"

#include <fmt/format.h>

namespace stretto::detail {
namespace {

// The memory is the agent's, and at most this much of it counts as the rank's at a time.
constexpr std::size_t most_touched_bytes = 4 << 20;

}  // namespace

template <class Call>
auto MemoryStore::on_loop(Call call) const {
  return WorldAccess::site(world_)
      ->submit(
          [call, snapshots = snapshots_](Collectives& /*collectives*/) { return call(*snapshots); })
      .get();
}

std::optional<Snapshot> MemoryStore::recover() const {
  return on_loop([](Snapshots& snapshots) { return snapshots.recover(); });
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
                       if (bytes.size() > most_touched_bytes) snapshots_->let_go(memory);
                       return part;
                     }};
  };
  for (const auto& [shard, memory] : snapshot.here) shards.here.push_back(shard);
  return load_state(world_, shards, state);
}

std::optional<std::string> MemoryStore::save(Image& image) const {
  const std::optional<Buffer> memory =
      on_loop([bytes = image.bytes()](Snapshots& snapshots) { return snapshots.begin(bytes); });
  if (!memory) return "some host has too little memory to spare";
  std::size_t touched = 0;
  image.write(FaultPoint::snapshot, [&](std::uint64_t offset, std::string_view bytes) {
    bytes.copy(memory->as<char>().data() + offset, bytes.size());
    touched += bytes.size();
    if (touched < most_touched_bytes) return;
    snapshots_->let_go(*memory);
    touched = 0;
  });
  on_loop([step = image.step()](Snapshots& snapshots) { return snapshots.commit(step); });
  return std::nullopt;
}

}  // namespace stretto::detail
