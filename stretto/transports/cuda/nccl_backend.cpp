// Collectives on GPU memory. Each group has a stream and a communicator per lane. An exchange
// involves only the peers that it names, so it runs on a communicator per pair instead.
#include <array>
#include <future>
#include <list>
#include <map>
#include <set>
#include <thread>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/transports/cuda/nccl_communicator.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline transports {
namespace {

constexpr Duration abort_timeout = std::chrono::seconds(5);

// Each in the order of its enum.
constexpr std::array nccl_types{ncclUint8,   ncclInt8,     ncclInt32,   ncclInt64,
                                ncclFloat16, ncclBfloat16, ncclFloat32, ncclFloat64};
constexpr std::array nccl_reductions{ncclSum, ncclProd, ncclMin, ncclMax};

/// What a ring would send. NCCL does not say what it did.
std::uint64_t bytes_sent_by(const Call& call, Rank rank) {
  const std::uint64_t size = call.group.members.size();
  if (call.has_shard()) return call.shard.bytes * (size - 1);
  if (call.operation == Operation::all_reduce) return 2 * call.whole.bytes * (size - 1) / size;
  if (call.operation == Operation::broadcast) {
    const Rank next = call.group.members[(index_of(call.group.members, rank) + 1) % size];
    return next == call.root ? 0 : call.whole.bytes;
  }
  if (call.operation == Operation::reduce) return rank == call.root ? 0 : call.whole.bytes;
  std::uint64_t bytes = 0;
  for (const Transfer& send : call.sends) bytes += send.peer == rank ? 0 : send.buffer.bytes;
  return bytes;
}

class NcclBackend final : public Backend {
 public:
  explicit NcclBackend(const CollectivesParts& parts)
      : rank_(parts.rank),
        device_(dynamic_cast<CudaDevice&>(parts.device)),
        api_(device_.context()->api()),
        host_(make_host_backend(parts)) {}

  ~NcclBackend() override {
    end();
    // A thread that is stuck in NCCL owns all that it uses, and ends with the process.
    aborted_.wait_for(abort_timeout) == std::future_status::ready ? aborter_.join()
                                                                  : aborter_.detach();
  }

  Future<Launch> launch(const Call& call) override {
    const ProfiledRange range(call.name());
    Channel& channel = channel_of(call.group);
    PeerCommunicators peers;
    if (call.operation == Operation::exchange) {
      for (const Rank peer : peers_of(call)) peers[peer] = co_await connect(channel, call, peer);
    } else if (call.group.members.size() > 1 && (call.has_transfers() || call.whole.bytes > 0)) {
      peers[rank_] = co_await connect(channel, call, rank_);
    }

    const auto held = held_.memory.emplace(held_.memory.end());
    for (const Buffer* buffer : call.buffers()) {
      held->push_back(*buffer);
      device_.wait(channel.stream, buffer->ready);
    }
    if (call.options.after) device_.wait(channel.stream, call.options.after->get().ready);
    if (const auto own = call.own_transfer(rank_); own && own->first.data != own->second.data) {
      device_.copy(own->first, own->second, channel.stream);
    }
    if (!peers.empty()) {
      co_await issue(call, peers, channel.stream);
    } else if (call.operation == Operation::all_gather) {
      device_.copy(call.shard, call.whole.slice(0, call.shard.bytes), channel.stream);
    } else if (call.operation == Operation::reduce_scatter) {
      device_.copy(call.whole.slice(0, call.shard.bytes), call.shard, channel.stream);
    }
    sent_bytes_ += bytes_sent_by(call, rank_);
    const std::shared_ptr<Event> ready = device_.record(channel.stream);
    channel.last = await_completion(channel.last, ready, std::move(peers), held);
    co_return Launch{ready, channel.last};
  }

  std::uint64_t sent_bytes() const override { return sent_bytes_; }

  /// An abort waits for the whole device, so the communicators are kept, to be used again.
  void retire(const Group& group) override {
    std::erase_if(channels_, [&](const auto& each) {
      const auto& [key, channel] = each;
      const std::vector<Rank>& members = key.members;
      if (key != group && key != pair_in(group, members.front(), members.back())) return false;
      for (const auto& [peer, communicator] : channel.communicators) {
        if (communicator && communicator->members().front() == rank_) {
          spare_communicators_.emplace(std::pair(communicator->members(), peer != rank_),
                                       communicator->tag());
        }
      }
      if (device_.nccl_orders_launches()) spare_streams_.push_back(channel.stream);
      return true;
    });
  }

  /// Only an abort frees a stream that waits for a dead peer, and the abort itself may hang.
  void end() override {
    if (aborter_.joinable()) return;
    std::promise<void> done;
    aborted_ = done.get_future();
    aborter_ = std::thread(
        [context = device_.context(), held = std::move(held_), done = std::move(done)]() mutable {
          // As one group: an abort waits for the device, and so for kernels of the other
          // communicators.
          const CudaContext::Use use(*context);
          context->api().start_group();
          held.communicators.clear();
          context->api().end_group();
          held.memory.clear();
          done.set_value();
        });
  }

 private:
  /// The communicator for each peer. That of the whole group is under this rank's own number.
  using PeerCommunicators = std::map<Rank, const NcclCommunicator*>;
  using Memory = std::list<std::vector<Buffer>>;

  struct Channel {
    Stream stream;
    PeerCommunicators communicators;
    Future<> last;
  };

  /// Freeing memory waits for the device, so after a failure it goes only once NCCL has stopped.
  struct Held {
    Memory memory;
    std::list<NcclCommunicator> communicators;
  };

  /// In rising order, which is how ranks that all connect at once avoid waiting in a circle.
  static std::set<Rank> peers_of(const Call& call) {
    std::set<Rank> peers;
    for (const auto* transfers : {&call.sends, &call.receives}) {
      for (const Transfer& transfer : *transfers) peers.insert(transfer.peer);
    }
    return peers;
  }

  /// Kernels of different communicators must start in one order on all ranks. Where NCCL does not
  /// see to that, one stream does.
  Channel& channel_of(const Group& group) {
    const auto [place, is_new] = channels_.try_emplace(group);
    if (!is_new) return place->second;
    if (!spare_streams_.empty()) {
      newest_stream_ = spare_streams_.back();
      spare_streams_.pop_back();
    } else if (!newest_stream_ || device_.nccl_orders_launches()) {
      newest_stream_ = device_.create_stream();
    }
    place->second.stream = *newest_stream_;
    return place->second;
  }

  Future<const NcclCommunicator*> connect(Channel& channel, const Call& call, Rank peer) {
    const NcclCommunicator*& known = channel.communicators[peer];
    if (known) co_return known;
    const bool is_pair = peer != rank_;
    const std::vector<Rank> members =
        is_pair ? std::vector{std::min(rank_, peer), std::max(rank_, peer)} : call.group.members;
    // The first member decides whether to use a spare one. Another member may not have retired its
    // old group yet, which does no harm, since all make their calls in one order.
    const Fabric::Tag tag = hash_of(call.group, members, is_pair);
    const auto spare = spare_communicators_.extract({members, is_pair});
    const Fabric::Tag chosen =
        co_await from_first_member(*host_, members, hash_of(tag), spare ? spare.mapped() : tag);
    if (chosen != tag) {
      co_return known = &*std::ranges::find(held_.communicators, chosen, &NcclCommunicator::tag);
    }
    NcclCommunicator& made = held_.communicators.emplace_back(device_.context(), members, tag);
    co_await made.open(rank_, *host_);
    co_await warm_up(made, members, peer, channel.stream);
    co_return known = &made;
  }

  /// NCCL connects on first use, which waits for the peer. Later calls then need not.
  Future<> warm_up(const NcclCommunicator& communicator, std::vector<Rank> members, Rank peer,
                   Stream stream) {
    constexpr std::size_t bytes = 256;
    const Buffer memory = device_.allocate(members.size() * bytes);
    held_.memory.push_back({memory});
    std::vector<Call> calls;
    if (peer != rank_) {
      calls.push_back({.operation = Operation::exchange,
                       .sends = {{{peer, memory.slice(0, bytes)}}},
                       .receives = {{{peer, memory.slice(bytes, bytes)}}}});
    } else {
      const Buffer shard = memory.slice(index_of(members, rank_) * bytes, bytes);
      calls.push_back({.operation = Operation::all_gather, .whole = memory, .shard = shard});
      calls.push_back({.operation = Operation::all_reduce, .whole = memory});
    }
    const PeerCommunicators peers{{peer, &communicator}};
    for (const Call& call : calls) co_await issue(call, peers, stream);
  }

  /// Ready once the call is on the stream.
  Future<> issue(const Call& call, const PeerCommunicators& peers, Stream stream) {
    {
      const CudaContext::Use use(*device_.context());
      api_.check(call.has_transfers() ? start_transfers(call, peers, handle_of(stream))
                                      : start_collective(call, *peers.at(rank_), handle_of(stream)),
                 "launch " + call.name());
    }
    for (const auto& [peer, communicator] : peers) {
      if (!communicator->spin()) co_await communicator->await_launch();
    }
  }

  ncclResult_t start_collective(const Call& call, const NcclCommunicator& communicator,
                                CUstream stream) const {
    const ncclDataType_t type = nccl_types.at(static_cast<std::size_t>(call.dtype));
    const ncclRedOp_t how = nccl_reductions.at(static_cast<std::size_t>(call.reduction));
    const std::size_t count =
        (call.has_shard() ? call.shard : call.whole).bytes / size_of(call.dtype);
    ncclComm_t handle = communicator.handle();
    std::byte* const whole = call.whole.data;
    switch (call.operation) {
      case Operation::all_gather:
        return api_.all_gather(call.shard.data, whole, count, type, handle, stream);
      case Operation::reduce_scatter:
        return api_.reduce_scatter(whole, call.shard.data, count, type, how, handle, stream);
      case Operation::all_reduce:
        return api_.all_reduce(whole, whole, count, type, how, handle, stream);
      case Operation::broadcast:
        return api_.broadcast(whole, whole, count, type, communicator.number_of(call.root), handle,
                              stream);
      case Operation::reduce:
        return api_.reduce(whole, whole, count, type, how, communicator.number_of(call.root),
                           handle, stream);
      default:
        return ncclInvalidUsage;
    }
  }

  /// As one NCCL group, or opposing transfers would wait for each other.
  ncclResult_t start_transfers(const Call& call, const PeerCommunicators& peers,
                               CUstream stream) const {
    api_.check(api_.start_group(), "start a group");
    ncclResult_t failure = ncclSuccess;
    const auto start_all = [&](const std::vector<TaggedTransfer>& transfers, auto start) {
      for (const Transfer& transfer : transfers) {
        if (transfer.peer == rank_) continue;
        const NcclCommunicator& own =
            *peers.at(call.operation == Operation::exchange ? transfer.peer : rank_);
        const ncclResult_t result = start(transfer.buffer.data, transfer.buffer.bytes, ncclUint8,
                                          own.number_of(transfer.peer), own.handle(), stream);
        if (result != ncclSuccess && result != ncclInProgress) failure = result;
      }
    };
    start_all(call.sends, api_.send);
    start_all(call.receives, api_.receive);
    const ncclResult_t ended = api_.end_group();
    return failure == ncclSuccess ? ended : failure;
  }

  /// Ready when the call's kernel has ended. It awaits `earlier` first, so that only the oldest
  /// call on a stream polls.
  Future<> await_completion(Future<> earlier, std::shared_ptr<Event> ready, PeerCommunicators peers,
                            Memory::iterator held) {
    co_await earlier;
    for (Backoff backoff;; co_await backoff.next()) {
      // A failed kernel also ends, so the communicators are asked after the event.
      const bool has_ended = device_.has_happened(ready);
      for (const auto& [peer, communicator] : peers) communicator->poll();
      if (has_ended) break;
    }
    held_.memory.erase(held);
  }

  Rank rank_;
  CudaDevice& device_;
  const CudaApi& api_;
  /// Carries the communicators' ids.
  std::unique_ptr<Backend> host_;
  std::map<Group, Channel> channels_;
  std::optional<Stream> newest_stream_;
  std::vector<Stream> spare_streams_;
  /// Those of which this rank is the first member, by their members and whether they are a pair's.
  std::multimap<std::pair<std::vector<Rank>, bool>, Fabric::Tag> spare_communicators_;
  Held held_;
  std::uint64_t sent_bytes_ = 0;
  std::thread aborter_;
  std::future<void> aborted_;
};

}  // namespace

std::unique_ptr<Backend> make_nccl_backend(const CollectivesParts& parts) {
  return std::make_unique<NcclBackend>(parts);
}

}  // namespace stretto::detail::inline transports
