#include "stretto/actors/process/shared_shelves.hpp"

#include <cstdlib>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stretto/actors/hosts/host_names.hpp"
#include "stretto/actors/process/resources.hpp"

namespace stretto::detail {
namespace {

class MappedShelves final : public Shelves {
 public:
  // As in "/proc/12/fd,7,8".
  explicit MappedShelves(std::string_view location) {
    const auto parts = split_list(location, ',');
    for (const std::string_view number : std::span(parts).subspan(1)) {
      paths_.push_back(fmt::format("{}/{}", parts.front(), number));
    }
    mappings_.resize(paths_.size());
  }

  int count() const override { return static_cast<int>(paths_.size()); }

  // A mapping is kept while it fits.
  Buffer open(int shelf) override {
    const Descriptor file = open_file(shelf);
    const auto bytes = static_cast<std::size_t>(lseek(file.number(), 0, SEEK_END));
    Buffer& mapping = mappings_.at(shelf);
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

  Buffer resize(int shelf, std::size_t bytes) override {
    if (open(shelf).bytes != bytes &&
        ftruncate(open_file(shelf).number(), static_cast<off_t>(bytes)) != 0) {
      throw Error("cannot make room for a snapshot: " + last_system_error());
    }
    return open(shelf);
  }

  std::size_t free_bytes() const override { return free_memory_bytes(); }

  // `ulimit -f` holds for these files too, and going past it is fatal.
  std::size_t max_shelf_bytes() const override {
    rlimit size{RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &size);
    return size.rlim_cur;
  }

  void let_go(const Buffer& part) const override { madvise(part.data, part.bytes, MADV_DONTNEED); }

 private:
  Descriptor open_file(int shelf) const {
    return {::open(paths_.at(shelf).c_str(), O_RDWR | O_CLOEXEC), "open the agent's snapshots"};
  }

  std::vector<std::string> paths_;
  std::vector<Buffer> mappings_;
};

}  // namespace

void ShelfFiles::provide(int ranks) {
  // A rank also takes two pipes and a ticket.
  constexpr int others = 64;
  allow_open_files((ranks * (shelves_per_rank + 3)) + others);
  while (std::ssize(files_) < std::ptrdiff_t{ranks} * shelves_per_rank) {
    files_.emplace_back(memfd_create("stretto-snapshot", MFD_CLOEXEC), "make room for snapshots");
    fchmod(files_.back().number(), S_IRUSR | S_IWUSR);
  }
}

std::string ShelfFiles::location() const {
  if (files_.empty()) return "";
  std::string text = fmt::format("/proc/{}/fd", getpid());
  for (const Descriptor& file : files_) text += fmt::format(",{}", file.number());
  return text;
}

std::shared_ptr<Shelves> inherited_shelves() {
  const char* location = std::getenv(shelves_variable);
  if (location == nullptr || *location == '\0') {
    throw UsageError(
        fmt::format("{} has not reached this rank; pass it on, or give --snapshot-every off",
                    shelves_variable));
  }
  return std::make_shared<MappedShelves>(location);
}

}  // namespace stretto::detail
