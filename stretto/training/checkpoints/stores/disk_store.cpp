#include "stretto/training/checkpoints/stores/disk_store.hpp"

#include <random>
#include <set>

#include <fmt/format.h>

#include "stretto/tensors/gather_values.hpp"
#include "stretto/training/checkpoints/format/rescue.hpp"

namespace stretto::detail::inline training {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder, ignored))
    names.insert(path.filename());
  return names;
}

}  // namespace

/// One rank's result. It has a fixed size, so that one all-gather collects all.
struct DiskStore::Outcome {
  ShardDigest digest;
  /// Empty, or ended by a zero.
  std::array<char, 492> problem{};
  int cause = 0;
};

DiskStore::DiskStore(const World& world, const fs::path& folder)
    : world_(world), folder_(fs::absolute(folder)) {
  const bool holds_lock = is_first_on_its_file_system();
  // After a restart, a host that was cut off may hold the lock until it notices.
  const auto timeout = WorldAccess::rank_context(world)->runtime().restarts() > 0 ? 60s : 2s;
  refuse_on_every_rank(world, [&] {
    if (holds_lock) lock_.emplace(folder_, timeout);
  });
  publish_rescued_parts();
}

void DiskStore::publish_rescued_parts() const {
  std::map<std::string, RescuedShards> by_name;
  for (auto& of_rank :
       gather_values(world_, lock_ ? list_rescued(folder_) : std::vector<RescuedShards>{})) {
    for (RescuedShards& shards : of_rank)
      by_name.try_emplace(shards.name, shards).first->second.digests.merge(shards.digests);
  }
  if (by_name.empty()) return;
  const std::vector<std::int64_t> saved = steps();
  RescuedShards newest{.step = saved.empty() ? 0 : saved.front()};
  for (const auto& [name, shards] : by_name) {
    if (shards.is_whole() && shards.step > newest.step) newest = shards;
  }
  refuse_on_every_rank(world_, [&] {
    if (lock_ && !newest.name.empty()) publish_rescued(folder_, newest);
  });
}

// Each host's first rank creates a marker file. It is first on its file system if it sees no marker
// of a lower rank.
bool DiskStore::is_first_on_its_file_system() const {
  const int host = WorldAccess::rank_context(world_)->runtime().position().host;
  const auto ranks = gather_values(world_, std::pair(host, std::uint32_t{std::random_device()()}));
  auto mark_of = [&](Rank rank) {
    return fmt::format(".mark-{:x}-{}.partial", ranks.front().second, rank);
  };
  const bool leads =
      std::ranges::find(ranks, host, [](auto& each) { return each.first; }) - ranks.begin() ==
      world_.rank();
  refuse_on_every_rank(world_, [&] {
    if (!leads) return;
    create_folder_or_refuse(folder_);
    NewFile(folder_ / mark_of(world_.rank())).write("");
  });
  const std::set<std::string> names = leads ? names_in(folder_) : std::set<std::string>{};
  world_.barrier();
  std::error_code ignored;
  if (leads) fs::remove(folder_ / mark_of(world_.rank()), ignored);
  return leads && std::ranges::none_of(std::views::iota(0, world_.rank()),
                                       [&](Rank rank) { return names.contains(mark_of(rank)); });
}

std::vector<std::int64_t> DiskStore::steps() const {
  std::set<std::int64_t, std::greater<>> all;
  for (const auto& steps :
       gather_values(world_, lock_ ? list_checkpoints(folder_) : std::vector<std::int64_t>{})) {
    all.insert(steps.begin(), steps.end());
  }
  return {all.begin(), all.end()};
}

std::optional<std::string> DiskStore::load(std::int64_t step, const SavedState& state) const {
  const fs::path path = path_of(step);
  std::optional<Manifest> own;
  auto problem = first_error(world_, [&] {
    if (lock_ && is_taken(path)) own = read_manifest(path);
    if (own && own->step != step) refuse(path, fmt::format("holds step {}", own->step));
  });
  if (problem) return problem;
  const auto manifests = gather_values(world_, own);
  const auto found = std::ranges::find_if(manifests, [](auto& each) { return each.has_value(); });
  if (found == manifests.end()) return shown(path.native()) + ": has gone";
  const std::vector<ShardDigest>& digests = (*found)->shards;

  ShardSet shards{.name = path, .count = static_cast<int>(digests.size()), .open = [&](int shard) {
                    ShardFile file = ShardFile::on_disk(path / shard_name(shard));
                    check_digest(file, digests[shard]);
                    return file;
                  }};
  const std::set<std::string> names = names_in(path);
  for (int shard = 0; shard < shards.count; ++shard) {
    if (names.contains(shard_name(shard))) shards.here.push_back(shard);
  }
  return load_state(world_, shards, state);
}

void DiskStore::set_aside_after(std::int64_t step, std::string_view suffix) const {
  if (lock_) lock_->set_aside_after(step, suffix);
}

void DiskStore::prune(Retention kept) const {
  if (lock_) lock_->prune(kept);
}

std::vector<DiskStore::Outcome> DiskStore::on_every_rank(
    const std::function<ShardDigest()>& work) const {
  const Buffer all = Buffer::allocate(sizeof(Outcome) * world_.size());
  const std::span outcomes = all.as<Outcome>();
  Outcome& own = outcomes[world_.rank()] = {};
  try {
    own.digest = work();
  } catch (const Error& error) {
    const std::string problem = fmt::format("rank {}: {}", world_.rank(), error.what());
    problem.copy(own.problem.data(), own.problem.size() - 1);
    if (const auto* known = dynamic_cast<const FileError*>(&error)) own.cause = known->cause();
  }
  WorldAccess::rank_context(world_)
      ->submit([all, group = Group{WorldAccess::members(world_), Lane::checkpoint},
                shard = all.slice(sizeof(Outcome) * world_.rank(), sizeof(Outcome))](
                   Collectives& collectives) {
        return collectives.all_gather(group, shard, all, DType::uint8,
                                      {.label = "saving a checkpoint"});
      })
      .get();
  return {outcomes.begin(), outcomes.end()};
}

std::optional<FileError> DiskStore::save(Retention kept, StagedShard& staged_shard) const {
  Manifest manifest{.step = staged_shard.step()};
  std::optional<FileError> problem;
  auto note = [&](const Outcome& outcome) {
    if (!problem && outcome.problem.front() != 0)
      problem.emplace(outcome.problem.data(), outcome.cause);
  };
  const std::vector<Outcome> written = on_every_rank([&] {
    const fs::path staged = staging_path(folder_, manifest.step);
    create_folder(staged);
    NewFile file(staged / shard_name(world_.rank()));
    const ShardDigest digest =
        staged_shard.write(FaultPoint::checkpoint, std::bind_front(&NewFile::write_at, &file));
    file.sync();
    return digest;
  });
  for (const Outcome& outcome : written) {
    note(outcome);
    manifest.shards.push_back(outcome.digest);
  }
  const std::vector<Outcome> published = on_every_rank([&] {
    if (lock_) problem ? lock_->abandon(manifest.step) : lock_->publish(manifest);
    return ShardDigest{};
  });
  std::ranges::for_each(published, note);
  if (lock_ && !problem) remove_rescued_up_to(folder_, manifest.step);
  if (!problem) prune(kept);
  return problem;
}

}  // namespace stretto::detail::inline training
