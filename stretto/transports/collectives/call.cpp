#include "stretto/transports/collectives/call.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include <fmt/format.h>

namespace stretto::detail::inline transports {
namespace {

// Each in the order of its enum.
constexpr std::array operation_names{"all_gather", "reduce_scatter", "all_reduce", "broadcast",
                                     "reduce",     "barrier",        "gather",     "scatter",
                                     "all_to_all", "exchange"};
constexpr std::array lane_names{"general",  "gather",  "reduce",   "tensor",
                                "pipeline", "meeting", "snapshot", "checkpoint"};

std::string_view name_of(Operation operation) {
  return operation_names.at(static_cast<std::size_t>(operation));
}

bool starts_at_root(Operation operation) {
  return operation == Operation::broadcast || operation == Operation::scatter;
}

bool ends_at_root(Operation operation) {
  return operation == Operation::reduce || operation == Operation::gather;
}

bool overlap(const Buffer& one, const Buffer& other) {
  const std::less<> before;
  return one.bytes > 0 && other.bytes > 0 && before(one.data, other.data + other.bytes) &&
         before(other.data, one.data + one.bytes);
}

[[noreturn]] void refuse(const Call& call, const std::string& fault) {
  throw UsageError(fmt::format("{}: {}", call.name(), fault));
}

void check_shard(const Call& call, Rank rank) {
  const std::vector<Rank>& members = call.group.members;
  if (call.whole.bytes != call.shard.bytes * members.size()) {
    refuse(call, fmt::format("the whole has {} bytes, which is not {} shards of {}",
                             call.whole.bytes, members.size(), call.shard.bytes));
  }
  if (overlap(call.shard, call.whole) &&
      call.shard.data != call.whole.data + (index_of(members, rank) * call.shard.bytes)) {
    refuse(call, "the shard overlaps the whole, but is not this rank's own range of it");
  }
}

void check_parts(const Call& call, Rank rank) {
  const bool has_all = call.operation == Operation::all_to_all || call.root == rank;
  const std::size_t expected = has_all ? call.group.members.size() : 0;
  if ((call.operation != Operation::gather && call.sends.size() != expected) ||
      (call.operation != Operation::scatter && call.receives.size() != expected)) {
    refuse(call, fmt::format("rank {} must give {} parts", rank, expected));
  }
  if (call.operation != Operation::all_to_all) {
    for (const Buffer* buffer : call.buffers()) {
      if (buffer->bytes != call.shard.bytes) refuse(call, "its parts differ in size");
    }
  }
  if (const auto own = call.own_transfer(rank); own && own->first.bytes != own->second.bytes) {
    refuse(call, fmt::format("rank {} sends itself {} bytes, and expects {}", rank,
                             own->first.bytes, own->second.bytes));
  }
}

void check_peers(const Call& call, Rank rank) {
  for (const auto* transfers : {&call.sends, &call.receives}) {
    for (const Transfer& transfer : *transfers) {
      if (transfer.peer == rank || std::ranges::count(call.group.members, transfer.peer) == 0) {
        refuse(call, fmt::format("rank {} is not another member of the group", transfer.peer));
      }
    }
  }
}

std::string describe_call(const CollectiveSignature& call) {
  std::string text(name_of(call.operation));
  if (call.operation != Operation::barrier && call.operation < Operation::all_to_all) {
    text += fmt::format(" of {} {}", call.bytes / size_of(call.dtype), name_of(call.dtype));
  }
  if (call.reduction != Reduction::sum) {
    text += fmt::format(" ({})", transports::name_of(call.reduction));
  }
  if (starts_at_root(call.operation)) text += fmt::format(" from rank {}", call.root);
  if (ends_at_root(call.operation)) text += fmt::format(" to rank {}", call.root);
  if (!call.label.empty()) text += fmt::format(" for {:?}", call.label);
  if (call.memory == MemoryKind::device) text += " on the GPU";
  if (call.lane != Lane::general) text += fmt::format(" in the {} lane", name_of(call.lane));
  return text;
}

std::string describe_call(const TransferSignature& transfer) {
  return fmt::format("exchange of {} bytes from rank {} to rank {}{}", transfer.bytes,
                     transfer.from, transfer.to,
                     transfer.memory == MemoryKind::device ? " on the GPU" : "");
}

}  // namespace

bool Call::has_root() const { return starts_at_root(operation) || ends_at_root(operation); }

std::optional<std::pair<Buffer, Buffer>> Call::own_transfer(Rank rank) const {
  const auto send = std::ranges::find(sends, rank, &Transfer::peer);
  const auto receive = std::ranges::find(receives, rank, &Transfer::peer);
  if (send == sends.end() || receive == receives.end()) return std::nullopt;
  return std::pair(send->buffer, receive->buffer);
}

std::vector<const Buffer*> Call::buffers() const {
  if (has_shard()) return {&whole, &shard};
  if (operation < Operation::barrier) return {&whole};
  std::vector<const Buffer*> all;
  for (const auto* transfers : {&sends, &receives}) {
    for (const Transfer& transfer : *transfers) all.push_back(&transfer.buffer);
  }
  return all;
}

MemoryKind Call::memory() const {
  if (!sends.empty()) return sends.front().buffer.kind;
  return receives.empty() ? whole.kind : receives.front().buffer.kind;
}

std::string Call::name() const {
  return fmt::format("{}{}{}", name_of(operation), options.label.empty() ? "" : " ", options.label);
}

CollectiveSignature Call::signature() const {
  return {.operation = operation,
          .lane = group.lane,
          .memory = memory(),
          .bytes = (operation == Operation::all_gather || has_transfers() ? shard : whole).bytes,
          .dtype = dtype,
          .reduction = reduction,
          .root = root,
          .label = options.label};
}

std::string encode_signature(const CallSignature& signature) {
  constexpr std::size_t usual_bytes = 96;
  Packet packet;
  packet.bytes.reserve(usual_bytes);
  wire::Writer(&packet).write(signature);
  return std::move(packet.bytes);
}

std::string describe_signature(const std::string& encoded) {
  return std::visit([](const auto& signature) { return describe_call(signature); },
                    wire::decode<CallSignature>({.bytes = encoded}));
}

std::string_view name_of(Lane lane) { return lane_names.at(static_cast<std::size_t>(lane)); }

std::size_t index_of(const std::vector<Rank>& members, Rank rank) {
  return static_cast<std::size_t>(std::ranges::find(members, rank) - members.begin());
}

void check_members(const std::vector<Rank>& members, Rank rank, int size) {
  std::vector<Rank> sorted = members;
  std::ranges::sort(sorted);
  if (!std::ranges::binary_search(sorted, rank)) {
    throw UsageError(fmt::format("rank {} is not in the group that it named", rank));
  }
  for (const Rank member : {sorted.front(), sorted.back()}) {
    if (member < 0 || member >= size) {
      throw UsageError(fmt::format("a group names rank {}, in a job of {}", member, size));
    }
  }
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    throw UsageError(fmt::format("a group names rank {} twice", *twice));
  }
}

void check_call(const Call& call, Rank rank, int size) {
  check_members(call.group.members, rank, size);
  const MemoryKind memory = call.memory();
  for (const Buffer* buffer : call.buffers()) {
    if (buffer->kind != memory) refuse(call, "its buffers mix host and GPU memory");
    if (!buffer->data && buffer->bytes > 0) refuse(call, "a buffer has a size but no memory");
    if (buffer->bytes % size_of(call.dtype) != 0) {
      refuse(call, fmt::format("{} bytes are not a whole number of {}", buffer->bytes,
                               name_of(call.dtype)));
    }
  }
  if (memory == MemoryKind::device && !is_logged(call.group.lane)) {
    refuse(call, fmt::format("the {} lane takes only host memory", name_of(call.group.lane)));
  }
  if (!has_kernel(call.reduction)) refuse(call, "no back end has that reduction");
  if (call.has_root() && std::ranges::count(call.group.members, call.root) == 0) {
    refuse(call, fmt::format("the root, rank {}, is not in the group", call.root));
  }
  if (call.has_shard()) check_shard(call, rank);
  if (call.operation == Operation::exchange) {
    check_peers(call, rank);
  } else if (call.has_transfers()) {
    check_parts(call, rank);
  }
}

}  // namespace stretto::detail::inline transports
