// Checks that the members of a group do the same things in the same order. Each rank numbers what
// it does with a set of members, and sends each entry to the next of them, which compares it with
// its own. The first difference fails the rank's System with an error that names both ranks and
// what each did. A rank with no work of its own can read ahead, and so follow its peers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "stretto/runtime/future.hpp"
#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline transports {

struct Entry {
  /// Completes "rank 2 ...", as in `called unit "blocks.1"`. Only this is compared.
  std::string what;
  /// How a follower does the same. Empty if it cannot.
  std::string replay;
  /// The rank whose program did it: a follower passes on the origin that it read.
  Rank origin = 0;
};

/// Loop thread only.
class CallLog {
 public:
  virtual ~CallLog() = default;

  virtual void record(const std::vector<Rank>& members, Entry entry) = 0;
  /// How many entries this rank has recorded with these members.
  virtual std::uint64_t position(const std::vector<Rank>& members) = 0;
  /// The previous member's entry at this rank's position, once it has come. It consumes nothing,
  /// has no deadline of its own, and may be dropped unanswered.
  virtual Future<Entry> peek(const std::vector<Rank>& members) = 0;
  /// Ready once all that this rank has recorded so far, in every group, has matched.
  virtual Future<> verified() = 0;
};

}  // namespace stretto::detail::inline transports
