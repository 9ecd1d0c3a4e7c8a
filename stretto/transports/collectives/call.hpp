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

enum class Operation {
  all_gather,
  reduce_scatter,
  all_reduce,
  broadcast,
  reduce,
  barrier,
  // These are made of transfers.
  gather,
  scatter,
  all_to_all,
  exchange
};

struct TaggedTransfer : Transfer {
  Fabric::Tag tag = 0;
};

/// All that must be equal on the members of a collective call.
struct CollectiveSignature {
  Operation operation = Operation::barrier;
  Lane lane = Lane::general;
  MemoryKind memory = MemoryKind::host;
  /// The size of one member's input, or in scatter of its output. In all_to_all it is 0.
  std::uint64_t bytes = 0;
  DType dtype = DType::uint8;
  Reduction reduction = Reduction::sum;
  Rank root = 0;
  std::string label;
};

/// All that must be equal on the two ranks of one transfer in an exchange or an all_to_all.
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
  /// Only in all_gather, reduce_scatter, gather and scatter.
  Buffer shard;
  /// Only in calls that are made of transfers. Except in exchange, a rank may be its own peer.
  std::vector<TaggedTransfer> sends;
  std::vector<TaggedTransfer> receives;
  /// A hash of the group, the call's place in its order, and its signature, so calls that differ
  /// never exchange a byte. The call's transfers count up from it.
  Fabric::Tag tag = 0;
  /// The flight recorder's sequences in which it is open: the group's, or one for each transfer
  /// of an exchange.
  std::vector<std::uint64_t> sequences;

  bool has_shard() const {
    return operation == Operation::all_gather || operation == Operation::reduce_scatter;
  }
  bool has_transfers() const { return operation >= Operation::gather; }
  bool has_root() const;
  /// What the rank sends to itself, and where that goes.
  std::optional<std::pair<Buffer, Buffer>> own_transfer(Rank rank) const;
  std::vector<const Buffer*> buffers() const;
  MemoryKind memory() const;
  /// The operation and the label.
  std::string name() const;
  CollectiveSignature signature() const;
};

std::string_view name_of(Lane lane);

/// The rank's index among the members, or the number of members if it is not one.
std::size_t index_of(const std::vector<Rank>& members, Rank rank);

/// How many calls, and how many messages, a rank may have under way.
constexpr std::size_t max_pending_calls = std::size_t{1} << 16;

// These throw UsageError.
void check_members(const std::vector<Rank>& members, Rank rank, int size);
void check_call(const Call& call, Rank rank, int size);

}  // namespace stretto::detail::inline transports
