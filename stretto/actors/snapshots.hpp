// Snapshots in memory, as opaque bytes: one file for each member. A file lies in memory that its
// host's agent holds, and a copy on another host, so it outlives its rank and its host. A snapshot
// stays until the next is whole everywhere, across restarts on any number of ranks.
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

  /// The newest of which every file is on some member's host. It stays until the next commit.
  Future<std::optional<Snapshot>> recover() { return recover_up_to(INT64_MAX); }
  /// The same, of those that are of no later step.
  virtual Future<std::optional<Snapshot>> recover_up_to(std::int64_t step) = 0;
  /// Memory for this rank's file, which any thread may then fill. Nothing, on every member, if some
  /// host has no room. It need not be followed by a commit.
  virtual Future<std::optional<Buffer>> begin(std::size_t bytes) = 0;
  /// Call it once the file is filled. Ready when the snapshot is whole everywhere.
  virtual Future<> commit(std::int64_t step) = 0;

  // These two are not collective.

  /// Only snapshots that were taken for the same folder are recovered. They are rescued to it, if
  /// it is an absolute path.
  virtual void use_folder(const std::string& /*folder*/) {}
  /// Drops what this rank holds of later steps. It needs an earlier recover().
  virtual void forget_after(std::int64_t /*step*/) {}

  /// Any thread, on its own. Stops counting a file's pages against this process. Nothing is lost.
  virtual void let_go(const Buffer& /*file*/) const {}
};

}  // namespace stretto::detail::inline actors
