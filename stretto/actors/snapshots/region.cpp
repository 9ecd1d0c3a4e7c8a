#include "stretto/actors/snapshots/region.hpp"

#include <atomic>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline actors {
namespace {

// The high half is the format's version, so a region of another version counts as blank.
enum class State : std::uint64_t { blank = 0, sealed = 0x2'0000'0001, confirmed = 0x2'0000'0002 };

// The entries follow it, and then the folder's name.
struct RegionHeader {
  std::atomic<State> state;
  SnapshotInfo info;
  std::size_t entries;
  std::size_t folder_bytes;
};

struct Entry {
  std::int64_t number;
  std::size_t offset;
  std::size_t bytes;
};

std::size_t in_pages(std::size_t bytes) {
  return (bytes + page_bytes - 1) / page_bytes * page_bytes;
}

std::size_t end_of_entries(std::size_t entries) {
  return sizeof(RegionHeader) + (entries * sizeof(Entry));
}

RegionHeader& header_of(const Buffer& memory) { return memory.as<RegionHeader>().front(); }

State state_of(const Buffer& memory) {
  return memory.bytes < sizeof(RegionHeader) ? State::blank : header_of(memory).state.load();
}

std::span<Entry> entries_of(const Buffer& memory) {
  return memory.slice(sizeof(RegionHeader), header_of(memory).entries * sizeof(Entry)).as<Entry>();
}

std::span<char> folder_of(const Buffer& memory) {
  const RegionHeader& header = header_of(memory);
  return memory.slice(end_of_entries(header.entries), header.folder_bytes).as<char>();
}

}  // namespace

std::size_t Region::bytes_for(const FileSizes& sizes, std::string_view folder) {
  std::size_t total = in_pages(end_of_entries(sizes.size()) + folder.size());
  for (const auto& [number, bytes] : sizes) total += in_pages(bytes);
  return total;
}

std::optional<SnapshotInfo> Region::info() const {
  const State state = state_of(memory_);
  if (state != State::sealed && state != State::confirmed) return std::nullopt;
  return header_of(memory_).info;
}

bool Region::is_confirmed() const { return state_of(memory_) == State::confirmed; }

std::map<int, Buffer> Region::files() const {
  std::map<int, Buffer> files;
  for (const Entry& entry : entries_of(memory_)) {
    files[static_cast<int>(entry.number)] = memory_.slice(entry.offset, entry.bytes);
  }
  return files;
}

std::string_view Region::folder() const {
  const std::span name = folder_of(memory_);
  return {name.data(), name.size()};
}

void Region::clear() {
  if (state_of(memory_) != State::blank) header_of(memory_).state = State::blank;
}

void Region::arrange(const FileSizes& sizes, std::string_view folder) {
  invariant(!info() && memory_.bytes >= bytes_for(sizes, folder),
            "a region is blank, and large enough");
  header_of(memory_).entries = sizes.size();
  header_of(memory_).folder_bytes = folder.size();
  folder.copy(folder_of(memory_).data(), folder.size());
  auto entry = entries_of(memory_).begin();
  std::size_t offset = in_pages(end_of_entries(sizes.size()) + folder.size());
  for (const auto& [number, bytes] : sizes) {
    *entry++ = {number, offset, bytes};
    offset += in_pages(bytes);
  }
}

void Region::seal(const SnapshotInfo& info) {
  header_of(memory_).info = info;
  header_of(memory_).state = State::sealed;
}

void Region::confirm() { header_of(memory_).state = State::confirmed; }

}  // namespace stretto::detail::inline actors
