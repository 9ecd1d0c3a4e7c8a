// One collective call as data. collectives.cpp checks and orders it, and a back end carries it out.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "stretto/runtime/transport.hpp"
#include "stretto/transports/collectives.hpp"
#include "stretto/transports/collectives/describe_ranks.hpp"

namespace stretto::detail::inline transports {

enum class Operation { all_gather, reduce_scatter, all_reduce, broadcast, barrier, exchange };

struct TaggedTransfer : Transfer {
  Fabric::Tag tag = 0;
};

/// All that must be equal on the members of a collective call.
struct CollectiveSignature {
  Operation operation = Operation::barrier;
  Lane lane = Lane::general;
  MemoryKind memory = MemoryKind::host;
  /// The size of one member's input.
  std::uint64_t bytes = 0;
  DType dtype = DType::uint8;
  Reduction reduction = Reduction::sum;
  Rank root = 0;
  std::string label;
};

/// All that must be equal on the two ranks of one transfer in an exchange.
struct TransferSignature {
  Rank from = 0;
  Rank to = 0;
  MemoryKind memory = MemoryKind::host;
  std::uint64_t bytes = 0;
};

/// Its encoding is what the call log compares, the flight recorder keeps, and tags are hashed from.
using CallSignature = std::variant<CollectiveSignature, TransferSignature>;

std::string encode_signature(const CallSignature& signature);
/// Puts an encoded CallSignature into words, as in "all_reduce of 8 float32".
std::string describe_signature(const std::string& encoded);

struct Call {
  Operation operation = Operation::barrier;
  Group group;
  CallOptions options;
  DType dtype = DType::uint8;
  Reduction reduction = Reduction::sum;
  Rank root = 0;
  Buffer whole;
  /// Only in all_gather and reduce_scatter.
  Buffer shard;
  /// Only in exchange.
  std::vector<TaggedTransfer> sends;
  std::vector<TaggedTransfer> receives;
  /// A hash of the group, the call's place in its order, and its signature, so calls that differ
  /// never exchange a byte. The call's transfers count up from it.
  Fabric::Tag tag = 0;
  /// The flight recorder's sequences in which it is open: one, or one for each transfer of an
  /// exchange.
  std::vector<std::uint64_t> sequences;

  bool has_shard() const {
    return operation == Operation::all_gather || operation == Operation::reduce_scatter;
  }
  std::vector<const Buffer*> buffers() const;
  MemoryKind memory() const;
  /// The operation and the label.
  std::string name() const;
  CollectiveSignature signature() const;
};

std::string_view name_of(Lane lane);

/// The rank's index among the members, or the number of members if it is not one.
std::size_t index_of(const std::vector<Rank>& members, Rank rank);

// These throw UsageError.
void check_members(const std::vector<Rank>& members, Rank rank, int size);
void check_call(const Call& call, Rank rank, int size);

}  // namespace stretto::detail::inline transports
