// Checks that the members of a group do the same things in the same order. Each rank numbers what
// it does with a set of members, and sends each entry to the next member, which compares it with
// its own entry of that number. The first difference fails the rank's System with an error that
// names both ranks and what each did. A rank with no work of its own can read its neighbour's next
// entry, and so do the same (see strategies/ordering/uneven_join.hpp).
//
// An entry is a typed value in its wire encoding. It is put into words only for a report, so the
// wording of a message is no part of the protocol.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "stretto/runtime/future.hpp"
#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline transports {

/// Decodes a value, and puts it into words.
using Describer = std::function<std::string(const std::string& value)>;

struct LogEntry {
  /// Which type `value` encodes: a CallSignature, nothing for a rank that has left the job, or a
  /// type of the strategies, which this layer does not know.
  enum class Kind : std::uint8_t { collective, departure, strategy };

  Kind kind = Kind::strategy;
  std::string value;
  /// The rank whose program did it. A rank that follows a peer passes on the origin that it read.
  Rank origin = 0;
  /// For a peer that has not been given the describer of the strategies. Usually empty.
  std::string fallback_description;

  bool matches(const LogEntry& other) const { return kind == other.kind && value == other.value; }
};

/// Use it on the loop only. Each method asserts that.
class CallLog {
 public:
  virtual ~CallLog() = default;

  /// Sets what describes entries of the kind `strategy`, the peers' as well as this rank's. Its
  /// words complete "rank 2 ...", as in `called unit "blocks.1"`.
  virtual void set_describer(Describer describer) = 0;

  virtual void record(const std::vector<Rank>& members, LogEntry entry) = 0;
  /// How many entries this rank has recorded with these members.
  virtual std::uint64_t position(const std::vector<Rank>& members) = 0;
  /// The previous member's entry at this rank's position, once it has come. It consumes nothing,
  /// has no deadline of its own, and may be dropped unanswered.
  virtual Future<LogEntry> peek(const std::vector<Rank>& members) = 0;
  /// Ready once all that this rank has recorded so far, in every group, has matched.
  virtual Future<> verified() = 0;
};

}  // namespace stretto::detail::inline transports
