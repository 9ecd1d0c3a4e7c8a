// In-memory snapshots, as opaque bytes: one file for each member rank. A file lies in memory that
// its host's agent holds, and a copy lies on another host, so it outlives both its rank and its
// host. A snapshot stays until the next is complete on every host, and survives restarts on any
// number of ranks.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "stretto/runtime/buffer.hpp"
#include "stretto/runtime/future.hpp"

namespace stretto::detail::inline actors {

struct Snapshot {
  std::int64_t step = 0;
  /// How many members saved it. A file's number is its member's place among them.
  int files = 0;
  /// The files in this host's memory. They may be read until the next commit.
  std::map<int, Buffer> here;
};

/// Call it from a coroutine on the loop thread. Every call is collective over the members, and
/// starts only after the last has finished.
class Snapshots {
 public:
  virtual ~Snapshots() = default;

  /// Finds the newest snapshot whose files are all on some member's host. It stays until the next
  /// commit.
  Future<std::optional<Snapshot>> recover() { return recover_up_to(INT64_MAX); }
  /// Like recover(), but ignores the snapshots of later steps.
  virtual Future<std::optional<Snapshot>> recover_up_to(std::int64_t step) = 0;
  /// Returns memory for this rank's file, which any thread may then fill. Returns nothing, on every
  /// member, if some host has no room. It need not be followed by a commit.
  virtual Future<std::optional<Buffer>> begin(std::size_t bytes) = 0;
  /// Call it once the file is filled. Ready when the snapshot is whole everywhere.
  virtual Future<> commit(std::int64_t step) = 0;

  // These two are not collective.

  /// Only snapshots that were taken for the same folder are recovered. If it is an absolute path,
  /// the agents write the newest snapshot there when the job ends badly.
  virtual void use_folder(const std::string& /*folder*/) {}
  /// Drops what this rank holds of later steps. It needs an earlier recover().
  virtual void forget_after(std::int64_t /*step*/) {}

  /// Stops counting a file's pages in this process's resident memory. The contents are kept. It is
  /// not collective, and any thread may call it.
  virtual void release_pages(const Buffer& /*file*/) const {}
};

}  // namespace stretto::detail::inline actors
