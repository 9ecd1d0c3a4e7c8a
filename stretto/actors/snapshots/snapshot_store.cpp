#include "stretto/actors/snapshots/snapshot_store.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "stretto/actors/snapshots/region.hpp"
#include "stretto/runtime/support/hash.hpp"

namespace stretto::detail::inline actors {
namespace {

using Numbers = std::vector<std::int64_t>;

// Copies go in pieces, so that touching new pages never holds the loop for long.
constexpr std::size_t piece_bytes = std::size_t{2} << 20;
// A serial has the job's number of restarts in its high bits, and a counter in this many low bits.
constexpr int count_bits = 40;

class SnapshotStore final : public Snapshots {
 public:
  SnapshotStore(Collectives& collectives, std::shared_ptr<Regions> regions,
                const RankPosition& position, std::vector<Rank> members, int restarts)
      : collectives_(collectives),
        regions_(std::move(regions)),
        position_(position),
        group_{std::move(members), Lane::snapshot},
        self_(static_cast<int>(std::ranges::find(group_.members, position.rank) -
                               group_.members.begin())),
        serial_(std::int64_t{restarts} << count_bits) {}

  Future<std::optional<Snapshot>> recover_up_to(std::int64_t step) override {
    draft_.reset();
    // Both calls synchronise the members, so that none is still changing a region afterwards.
    co_await (hosts_.empty() ? discover_layout() : collectives_.barrier(group_, {}));
    for (std::int64_t bound = std::numeric_limits<std::int64_t>::max();;) {
      kept_ = (co_await all_reduce_max({newest_before(bound, step)}))[0];
      serial_ = std::max(serial_, kept_);
      if (kept_ == 0) co_return std::nullopt;

      Snapshot snapshot;
      SnapshotInfo info{.step = std::numeric_limits<std::int64_t>::min()};
      for (const Region& region : holding(kept_)) {
        info = region.info().value();
        snapshot.here.merge(region.files());
      }
      const Numbers known = co_await all_reduce_max({info.step, info.files});
      snapshot.step = known[0];
      snapshot.files = static_cast<int>(known[1]);
      Numbers present(snapshot.files);
      for (const auto& [number, file] : snapshot.here) present.at(number) = 1;
      present = co_await all_reduce_max(present);
      if (std::ranges::count(present, 0) == 0) {
        // Confirm it everywhere, since the only host that has confirmed it may be the next to fail.
        for (Region& region : holding(kept_)) region.confirm();
        co_await collectives_.barrier(group_, {});
        co_return snapshot;
      }
      bound = kept_;
    }
  }

  Future<std::optional<Buffer>> begin(std::size_t bytes) override {
    if (hosts_.empty()) co_await recover();
    draft_.reset();
    const Numbers sizes = co_await gather(static_cast<std::int64_t>(bytes));
    FileSizes files;
    for (int member = 0; member < std::ssize(sizes); ++member) {
      if (member == self_ || buddies_[member] == self_) files[member] = sizes[member];
    }
    const std::size_t needed = Region::bytes_for(files, folder_);
    if (!co_await all_have_room(needed)) co_return std::nullopt;

    const int first = position_.local_rank * regions_per_rank;
    const int spare = holds(open(first), kept_) ? first + 1 : first;
    open(spare).clear();
    draft_.emplace(regions_->resize(spare, needed));
    draft_->arrange(files, folder_);
    co_return draft_->files().at(self_);
  }

  Future<> commit(std::int64_t step) override {
    if (!draft_) throw UsageError("a snapshot is committed that has not been begun");
    Region region = std::exchange(draft_, std::nullopt).value();
    co_await copy(region.files());
    region.seal({series_, ++serial_, step, std::ssize(group_.members)});
    co_await collectives_.barrier(group_, {});
    region.confirm();
    // Free the regions of ranks that the host no longer has. The snapshot before this one stays
    // whole, for a job that goes back to its hosts before a resize.
    const int unused = position_.local_size * regions_per_rank;
    for (int index = unused; position_.local_rank == 0 && index < regions_->count(); ++index) {
      if (!holds(open(index), kept_)) regions_->resize(index, 0);
    }
    co_await collectives_.barrier(group_, {});
    kept_ = serial_;
  }

  void use_folder(const std::string& folder) override { folder_ = folder; }

  void forget_after(std::int64_t step) override {
    for (int index = 0; index < regions_->count(); ++index) {
      // The host's first rank also clears the regions of ranks that the host no longer has.
      const int writer = index / regions_per_rank;
      if ((writer < position_.local_size ? writer : 0) != position_.local_rank) continue;
      Region region = open(index);
      const std::optional<SnapshotInfo> info = region.info();
      if (info && info->step > step && holds(region, info->serial)) region.clear();
    }
  }

  void release_pages(const Buffer& file) const override { regions_->release_pages(file); }

 private:
  // Finds each member's host and its buddy: the rank of the next host that keeps a copy of its
  // file.
  Future<> discover_layout() {
    hosts_ = co_await gather(position_.host);
    const Numbers local_ranks = co_await gather(position_.local_rank);
    // A subset of the job shares its hosts' regions with other subsets. Its snapshots are marked by
    // its layout, so it finds them again only in the same layout.
    if (std::ssize(hosts_) < position_.size) {
      series_ = hash_of(group_.members, position_.size, local_ranks);
    }
    std::map<std::int64_t, std::vector<int>> members_by_host;
    for (int member = 0; member < std::ssize(hosts_); ++member) {
      members_by_host[hosts_[member]].push_back(member);
      if (hosts_[member] == position_.host) local_members_.insert(local_ranks[member]);
    }
    // An earlier store may have left snapshots that are incomplete or for another folder, and their
    // serials must not be used again.
    for (int side = 0; side < regions_per_rank; ++side) {
      const auto info = open((position_.local_rank * regions_per_rank) + side).info();
      if (info) serial_ = std::max(serial_, info->serial);
    }
    serial_ = (co_await all_reduce_max({serial_}))[0];
    buddies_.resize(hosts_.size());
    for (auto host = members_by_host.begin(); host != members_by_host.end(); ++host) {
      const auto next =
          std::next(host) == members_by_host.end() ? members_by_host.begin() : std::next(host);
      for (std::size_t index = 0; index < host->second.size(); ++index) {
        buddies_[host->second[index]] = next->second[index % next->second.size()];
      }
    }
  }

  // Both regions need room, or the first snapshot could never be replaced. Training is between
  // steps now, and will want memory again, so snapshots take at most half of what is free.
  Future<bool> all_have_room(std::size_t needed) {
    std::size_t growth = 0;
    for (int side = 0; side < regions_per_rank; ++side) {
      const Region region = open((position_.local_rank * regions_per_rank) + side);
      growth += needed - std::min(needed, region.bytes());
    }
    const Numbers growths = co_await gather(static_cast<std::int64_t>(growth));
    std::size_t on_host = 0;
    for (std::size_t member = 0; member < hosts_.size(); ++member) {
      if (hosts_[member] == position_.host) on_host += growths[member];
    }
    const bool fits = on_host == 0 || (on_host <= regions_->free_bytes() / 2 &&
                                       needed <= regions_->max_region_bytes());
    co_return (co_await all_reduce_max({fits ? 0 : 1}))[0] == 0;
  }

  Future<> copy(std::map<int, Buffer> files) {
    for (std::size_t offset = 0;; offset += piece_bytes) {
      std::vector<Transfer> sends;
      std::vector<Transfer> receives;
      for (const auto& [member, file] : files) {
        if (offset >= file.bytes || buddies_[member] == member) continue;
        const Buffer piece = file.slice(offset, std::min(piece_bytes, file.bytes - offset));
        if (member == self_) {
          sends.push_back({group_.members[buddies_[self_]], piece});
        } else {
          receives.push_back({group_.members[member], piece});
        }
      }
      if (sends.empty() && receives.empty()) co_return;
      co_await collectives_.exchange(group_, sends, receives, {.label = "snapshot"});
      for (const auto& [member, file] : files) release_pages(file);
    }
  }

  Region open(int index) const { return Region(regions_->open(index)); }

  bool holds(const Region& region, std::int64_t serial) const {
    const std::optional<SnapshotInfo> info = region.info();
    return info && info->series == series_ && info->serial == serial && region.folder() == folder_;
  }

  // A subset reads only its members' regions, since other ranks may be resizing theirs.
  std::vector<Region> readable() const {
    std::vector<Region> regions;
    for (int index = 0; index < regions_->count(); ++index) {
      if (series_ == 0 || local_members_.contains(index / regions_per_rank)) {
        regions.push_back(open(index));
      }
    }
    return regions;
  }

  std::vector<Region> holding(std::int64_t serial) const {
    std::vector<Region> regions = readable();
    std::erase_if(regions, [&](const Region& region) { return !holds(region, serial); });
    return regions;
  }

  std::int64_t newest_before(std::int64_t bound, std::int64_t latest_step) const {
    std::int64_t newest = 0;
    for (const Region& region : readable()) {
      if (!region.is_confirmed()) continue;
      const SnapshotInfo info = region.info().value();
      if (info.serial < bound && info.step <= latest_step && holds(region, info.serial))
        newest = std::max(newest, info.serial);
    }
    return newest;
  }

  static Buffer buffer_of(const Numbers& numbers) {
    return Buffer::copy_of(std::as_bytes(std::span(numbers)));
  }

  static Numbers numbers_in(const Buffer& buffer) {
    const auto numbers = buffer.as<std::int64_t>();
    return {numbers.begin(), numbers.end()};
  }

  Future<Numbers> gather(std::int64_t own) {
    const Buffer all = Buffer::allocate(group_.members.size() * sizeof own);
    return collectives_.all_gather(group_, buffer_of({own}), all, DType::int64, {})
        .then(numbers_in);
  }

  Future<Numbers> all_reduce_max(const Numbers& own) {
    return collectives_.all_reduce(group_, buffer_of(own), DType::int64, Reduction::max, {})
        .then(numbers_in);
  }

  Collectives& collectives_;
  std::shared_ptr<Regions> regions_;
  RankPosition position_;
  Group group_;
  int self_;
  /// Both are indexed by member. On a single host, each member is its own buddy.
  Numbers hosts_;
  std::vector<int> buddies_;
  /// The local ranks of the members on this host.
  std::set<std::int64_t> local_members_;
  /// Tells this subset's snapshots from those of others. 0 if the members are the whole job.
  std::uint64_t series_ = 0;
  std::string folder_;
  std::int64_t serial_;
  /// The serial of the snapshot that must stay, or 0.
  std::int64_t kept_ = 0;
  std::optional<Region> draft_;
};

}  // namespace

std::shared_ptr<Snapshots> make_snapshots(Collectives& collectives,
                                          std::shared_ptr<Regions> regions,
                                          const RankPosition& position, std::vector<Rank> members,
                                          int restarts) {
  return std::make_shared<SnapshotStore>(collectives, std::move(regions), position,
                                         std::move(members), restarts);
}

}  // namespace stretto::detail::inline actors
