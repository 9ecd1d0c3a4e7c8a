#include "stretto/actors/snapshots/shared_regions.hpp"

#include <cstdlib>
#include <tuple>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stretto/actors/snapshots/region.hpp"
#include "stretto/launch/hosts/host_names.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/runtime/support/hash.hpp"

namespace stretto::detail::inline actors {
namespace {

class MappedRegions final : public Regions {
 public:
  // `location` is a folder and some descriptors, as in "/proc/12/fd,7,8".
  explicit MappedRegions(std::string_view location) {
    const auto parts = split_list(location, ',');
    for (const std::string_view number : std::span(parts).subspan(1)) {
      paths_.push_back(fmt::format("{}/{}", parts.front(), number));
    }
    mappings_.resize(paths_.size());
  }

  int count() const override { return static_cast<int>(paths_.size()); }

  // A mapping is reused until the file's size changes.
  Buffer open(int region) override {
    const Descriptor file = open_file(region);
    const auto bytes = static_cast<std::size_t>(lseek(file.number(), 0, SEEK_END));
    Buffer& mapping = mappings_.at(region);
    if (mapping.bytes == bytes) return mapping;
    mapping = {};
    if (bytes == 0) return mapping;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
    if (start == MAP_FAILED) throw Error("cannot map a snapshot: " + last_system_error());
    mapping = {.data = static_cast<std::byte*>(start),
               .bytes = bytes,
               .owner = {start, [bytes](void* mapped) { munmap(mapped, bytes); }}};
    return mapping;
  }

  Buffer resize(int region, std::size_t bytes) override {
    if (open(region).bytes != bytes &&
        ftruncate(open_file(region).number(), static_cast<off_t>(bytes)) != 0) {
      throw Error("cannot make room for a snapshot: " + last_system_error());
    }
    return open(region);
  }

  std::size_t free_bytes() const override { return free_memory_bytes(); }

  // `ulimit -f` holds for these files too, and going past it is fatal.
  std::size_t max_region_bytes() const override {
    rlimit size{RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &size);
    return size.rlim_cur;
  }

  void release_pages(const Buffer& part) const override {
    madvise(part.data, part.bytes, MADV_DONTNEED);
  }

 private:
  Descriptor open_file(int region) const {
    return {::open(paths_.at(region).c_str(), O_RDWR | O_CLOEXEC), "open the agent's snapshots"};
  }

  std::vector<std::string> paths_;
  std::vector<Buffer> mappings_;
};

}  // namespace

RegionFiles::RegionFiles(int slots) {
  // Each rank also takes eight descriptors: two pipes, its credentials, and those of a warm
  // restart.
  constexpr int others = 64;
  allow_open_files((slots * (regions_per_rank + 8)) + others);
  while (std::ssize(files_) < std::ptrdiff_t{slots} * regions_per_rank) {
    files_.emplace_back(memfd_create("stretto-snapshot", MFD_CLOEXEC), "make room for snapshots");
    fchmod(files_.back().number(), S_IRUSR | S_IWUSR);
  }
}

void RegionFiles::provide(int ranks) {
  provided_ = std::max(provided_, static_cast<std::size_t>(ranks) * regions_per_rank);
  invariant(provided_ <= files_.size(), "a host runs no more ranks than it has slots");
}

void RegionFiles::drop() {
  for (const Descriptor& file : files_) std::ignore = ftruncate(file.number(), 0);
  provided_ = 0;
}

std::string RegionFiles::location() const { return provided_ == 0 ? "" : location_of(provided_); }

std::string RegionFiles::location_of(std::size_t regions) const {
  std::string text = fmt::format("/proc/{}/fd", getpid());
  for (const Descriptor& file : std::span(files_).first(regions)) {
    text += fmt::format(",{}", file.number());
  }
  return text;
}

// Unconfirmed snapshots count too. One that is only sealed here may be confirmed on another host,
// which may then have overwritten the one before.
std::vector<HeldSnapshot> RegionFiles::newest(std::uint64_t job) const {
  MappedRegions regions(location_of(files_.size()));
  std::map<std::pair<std::int64_t, std::uint64_t>, HeldSnapshot, std::greater<>> by_serial;
  std::map<std::string, std::int64_t> confirmed;
  for (int index = 0; index < regions.count(); ++index) {
    const Region region(regions.open(index));
    const std::optional<SnapshotInfo> info = region.info();
    if (!info || !region.folder().starts_with('/')) continue;
    HeldSnapshot& held = by_serial[{info->serial, info->series}];
    held.folder = region.folder();
    held.id = hash_of(job, info->series, info->serial);
    held.snapshot.step = info->step;
    held.snapshot.files = static_cast<int>(info->files);
    held.snapshot.here.merge(region.files());
    if (region.is_confirmed())
      confirmed[held.folder] = std::max(confirmed[held.folder], info->serial);
  }
  std::vector<HeldSnapshot> all;
  for (auto& [key, held] : by_serial) {
    const auto [serial, series] = key;
    // A subset of the ranks may have two snapshots, and the older may be the one that other subsets
    // have too. It is written first, since it would be skipped once a newer step is on disk.
    if (series != 0)
      all.insert(all.begin(), std::move(held));
    else if (serial >= confirmed[held.folder])
      all.push_back(std::move(held));
  }
  return all;
}

std::shared_ptr<Regions> inherited_regions() {
  const char* location = std::getenv(regions_variable);
  if (location == nullptr || *location == '\0') {
    throw UsageError(
        fmt::format("{} has not reached this rank; pass it on, or give --snapshot-every off",
                    regions_variable));
  }
  return std::make_shared<MappedRegions>(location);
}

}  // namespace stretto::detail::inline actors
