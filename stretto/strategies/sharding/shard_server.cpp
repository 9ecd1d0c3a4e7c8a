#include "stretto/strategies/sharding/shard_server.hpp"

#include <deque>
#include <map>

#include <ATen/ops/empty.h>

#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto::detail::inline strategies {
namespace shard_messages {

using Key = ShardServer::Key;

struct Publish {
  static constexpr bool local_only = true;
  Key key;
  Buffer piece;
};
struct EndChange {
  static constexpr bool local_only = true;
  std::array<std::uint64_t, 2> changes;
  std::shared_ptr<Event> written;
};
/// Goes to the first member, which counts them. With no key, it stands for all.
struct Retire {
  std::optional<Key> key;
};
struct Free {
  std::optional<Key> key;
};
struct Read {
  using Reply = Buffer;
  Key key = 0;
  /// How many changes of that reach the reader has made.
  Reach reach = Reach::job;
  std::uint64_t changes = 0;
  std::uint64_t offset_bytes = 0;
  std::uint64_t bytes = 0;
};

}  // namespace shard_messages

namespace {

constexpr std::int64_t bytes_per_read = std::int64_t{8} << 20;
constexpr std::size_t most_open_reads = 8;
constexpr Duration event_poll_interval = std::chrono::microseconds(100);

}  // namespace

class ShardServer::ServingActor final : public Actor {
 public:
  using Publish = shard_messages::Publish;
  using EndChange = shard_messages::EndChange;
  using Retire = shard_messages::Retire;
  using Free = shard_messages::Free;
  using Read = shard_messages::Read;
  using Accepts = Messages<Publish, EndChange, Retire, Free, Read>;

  ServingActor(Device& device, std::vector<Peer> members)
      : device_(device), members_(std::move(members)) {}

  void handle(Publish message) {
    pieces_[message.key] = std::move(message.piece);
    std::exchange(news_, {}).fulfil();
  }

  void handle(EndChange message) {
    changes_ = message.changes;
    written_ = std::move(message.written);
    std::exchange(news_, {}).fulfil();
  }

  void handle(Retire message) {
    if (++retired_[message.key] < members_.size()) return;
    retired_.erase(message.key);
    for (const Peer& member : members_) {
      find<ServingActor>(member.rank, member.actor).send(Free{message.key});
    }
  }

  void handle(Free message) { message.key ? void(pieces_.erase(*message.key)) : stop(); }

  Future<Buffer> handle(Read read) {
    const std::uint64_t& changes = changes_.at(static_cast<std::size_t>(read.reach));
    while (changes < read.changes || !pieces_.contains(read.key)) co_await news_.future();
    if (changes > read.changes) {
      throw Refusal("a tensor changed as it was read: use an engine from one thread only");
    }
    Buffer part = pieces_.at(read.key).slice(read.offset_bytes, read.bytes);
    if (part.kind == MemoryKind::host) co_return part;
    if (!stream_) stream_ = device_.create_stream();
    device_.wait(*stream_, written_);
    Buffer copy = device_.copy(part, Buffer::allocate(read.bytes), *stream_);
    while (!device_.has_happened(copy.ready)) co_await sleep(event_poll_interval);
    copy.ready.reset();
    co_return copy;
  }

 private:
  Device& device_;
  const std::vector<Peer> members_;
  std::map<Key, Buffer> pieces_;
  std::map<std::optional<Key>, std::size_t> retired_;
  std::array<std::uint64_t, 2> changes_{};
  std::shared_ptr<Event> written_;
  std::optional<Stream> stream_;
  Promise<> news_;
};

// Only Python reads what other stages, tensor ranks and expert ranks hold.
std::vector<ShardServer::Peer> ShardServer::find_peers(const EngineContext& context,
                                                       const std::string& name) {
  const int stage = context.mesh.pipeline.rank();
  if (context.options.planned && (context.splits_model() || context.options.planned->expert > 1)) {
    return gather_values(context.everyone,
                         Peer{context.rank_context.runtime().position().rank, name, stage});
  }
  std::vector<Peer> peers;
  peers.reserve(context.data_groups.shard_group.size());
  for (const Rank rank : context.data_groups.shard_group) peers.push_back({rank, name, stage});
  return peers;
}

ShardServer::ShardServer(const EngineContext& context, const std::string& name)
    : context_(context),
      peers_(find_peers(context, name)),
      actor_(context.rank_context.runtime().system().spawn<ServingActor>(
          name, context.rank_context.runtime().device(), peers_)) {}

ShardServer::~ShardServer() {
  try {
    retire({});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job has ended, and the actors too.
  }
}

void ShardServer::publish(Key key, const at::Tensor& piece) const {
  actor_.send(shard_messages::Publish{key, context_.rank_context.to_buffer(piece)});
}

void ShardServer::retire(std::optional<Key> key) const {
  System& system = context_.rank_context.runtime().system();
  system.find<ServingActor>(peers_.front().rank, peers_.front().actor)
      .send(shard_messages::Retire{key});
}

void ShardServer::end_change(Reach reach) {
  if (reach == Reach::job) ++changes_.front();
  ++changes_.back();
  actor_.send(shard_messages::EndChange{changes_, context_.rank_context.record_event()});
}

at::Tensor ShardServer::fetch(Key key, const at::Tensor& own, const DataGroups& groups,
                              at::IntArrayRef counts) const {
  std::vector<Holding> holdings(groups.shards());
  for (int shard = 0; shard < groups.shards(); ++shard) {
    holdings[shard] = {groups.shard_group[shard], key, counts[shard]};
  }
  return fetch(holdings, own);
}

at::Tensor ShardServer::fetch(const std::vector<Holding>& holdings, const at::Tensor& own) const {
  RankContext& rank_context = context_.rank_context;
  RankRuntime& runtime = rank_context.runtime();
  std::int64_t total = 0;
  for (const Holding& holding : holdings) total += holding.count;
  const at::Tensor whole = at::empty({total}, own.options());
  std::deque<std::pair<at::Tensor, Future<Buffer>>> open;
  const auto finish_oldest = [&] {
    const auto& [place, reply] = open.front();
    place.copy_(as_tensor(rank_context.wait(reply), at::kByte));
    open.pop_front();
  };
  Range range;
  for (const auto& [rank, key, count] : holdings) {
    range = {range.end(), count};
    if (count == 0) continue;
    if (rank == runtime.position().rank) {
      range.of(whole).copy_(own);
      continue;
    }
    const auto peer = std::ranges::find(peers_, rank, &Peer::rank);
    invariant(peer != peers_.end(), "a piece is read from a peer");
    const auto actor = runtime.system().find<ServingActor>(rank, peer->actor);
    const Reach reach = peer->stage == context_.mesh.pipeline.rank() ? Reach::stage : Reach::job;
    std::uint64_t offset = 0;
    for (const at::Tensor& place : range.of(whole).view(at::kByte).split(bytes_per_read)) {
      if (open.size() == most_open_reads) finish_oldest();
      const shard_messages::Read read{key, reach, changes_.at(static_cast<std::size_t>(reach)),
                                      offset, place.nbytes()};
      open.emplace_back(place, actor.request(read, runtime.stall_timeout()));
      offset += read.bytes;
    }
  }
  while (!open.empty()) finish_oldest();
  return whole;
}

}  // namespace stretto::detail::inline strategies
