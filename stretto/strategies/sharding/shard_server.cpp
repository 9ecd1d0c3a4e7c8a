#include "stretto/strategies/sharding/shard_server.hpp"

#include <deque>
#include <map>
#include <numeric>

#include <ATen/ops/empty.h>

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

  ServingActor(Device& device, std::vector<Rank> members)
      : device_(device), members_(std::move(members)) {}

  void handle(Publish message) {
    pieces_[message.key] = std::move(message.piece);
    std::exchange(news_, {}).fulfil();
  }

  void handle(EndChange message) {
    ++changes_;
    written_ = std::move(message.written);
    std::exchange(news_, {}).fulfil();
  }

  void handle(Retire message) {
    if (++retired_[message.key] < members_.size()) return;
    retired_.erase(message.key);
    for (const Rank member : members_) {
      find<ServingActor>(member, address().name).send(Free{message.key});
    }
  }

  void handle(Free message) { message.key ? void(pieces_.erase(*message.key)) : stop(); }

  Future<Buffer> handle(Read read) {
    while (changes_ < read.changes || !pieces_.contains(read.key)) co_await news_.future();
    if (changes_ > read.changes) {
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
  const std::vector<Rank> members_;
  std::map<Key, Buffer> pieces_;
  std::map<std::optional<Key>, std::size_t> retired_;
  std::uint64_t changes_ = 0;
  std::shared_ptr<Event> written_;
  std::optional<Stream> stream_;
  Promise<> news_;
};

ShardServer::ShardServer(const EngineContext& context, const std::string& name)
    : context_(context),
      name_(name),
      actor_(context.rank_context.runtime().system().spawn<ServingActor>(
          name, context.rank_context.runtime().device(), context.data_groups.shard_group)) {}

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
  system.find<ServingActor>(context_.data_groups.shard_group.front(), name_)
      .send(shard_messages::Retire{key});
}

void ShardServer::end_change() {
  ++changes_;
  actor_.send(shard_messages::EndChange{context_.rank_context.record_event()});
}

at::Tensor ShardServer::fetch(Key key, const at::Tensor& own, at::IntArrayRef counts) const {
  RankContext& rank_context = context_.rank_context;
  RankRuntime& runtime = rank_context.runtime();
  const DataGroups& groups = context_.data_groups;
  const at::Tensor whole = at::empty({std::reduce(counts.begin(), counts.end())}, own.options());
  std::deque<std::pair<at::Tensor, Future<Buffer>>> open;
  const auto finish_oldest = [&] {
    const auto& [place, reply] = open.front();
    place.copy_(as_tensor(rank_context.wait(reply), at::kByte));
    open.pop_front();
  };
  const std::vector<at::Tensor> pieces = whole.split_with_sizes(counts);
  for (int shard = 0; shard < groups.shards(); ++shard) {
    if (shard == groups.shard || counts[shard] == 0) continue;
    const auto peer = runtime.system().find<ServingActor>(groups.shard_group[shard], name_);
    std::uint64_t offset = 0;
    for (const at::Tensor& place : pieces[shard].view(at::kByte).split(bytes_per_read)) {
      if (open.size() == most_open_reads) finish_oldest();
      const shard_messages::Read read{key, changes_, offset, place.nbytes()};
      open.emplace_back(place, peer.request(read, runtime.stall_timeout()));
      offset += read.bytes;
    }
  }
  pieces[groups.shard].copy_(own);
  while (!open.empty()) finish_oldest();
  return whole;
}

}  // namespace stretto::detail::inline strategies
