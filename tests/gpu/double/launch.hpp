// One NCCL kernel: a collective, or a group of transfers. It ends only when every peer has started
// its own side, so nothing is buffered.
#pragma once

#include <functional>

#include "tests/gpu/double/memory.hpp"
#include "tests/gpu/double/post.hpp"

namespace stretto::gpu_double {

struct Launch {
  /// What it has to do with one peer.
  struct Part {
    std::string peer;
    Note note;
    /// Read when the kernel starts.
    std::span<const std::byte> outgoing;
    std::optional<std::string> incoming;
  };

  /// Returns whether it has ended. Rejects a peer that has made another call.
  bool run(Post& post);

  std::string name;
  std::vector<Access> accesses;
  std::vector<Part> parts;
  /// Each writes results, once all parts have theirs.
  std::vector<std::function<void(const std::vector<Part>&)>> endings;
  bool has_started = false;
};

}  // namespace stretto::gpu_double
