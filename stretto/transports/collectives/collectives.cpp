// Checks each collective call, gives it its place in the order and in the call log, and hands it to
// the back end for its memory: host/host_backend.cpp or cuda/nccl_backend.cpp.
#include <map>
#include <utility>

#include <fmt/format.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/transports/collectives/backend.hpp"
#include "stretto/transports/collectives/point_to_point.hpp"
#include "stretto/transports/collectives/ring_call_log.hpp"

namespace stretto::detail::inline transports {
namespace {

std::vector<TaggedTransfer> untagged(const std::vector<Transfer>& transfers) {
  std::vector<TaggedTransfer> tagged;
  tagged.reserve(transfers.size());
  for (const Transfer& transfer : transfers) tagged.push_back({transfer});
  return tagged;
}

/// Part i goes with member i. A list of the wrong length stays so, for check_call to refuse.
std::vector<TaggedTransfer> by_member(const Group& group, std::vector<Buffer> parts) {
  std::vector<TaggedTransfer> transfers;
  transfers.reserve(parts.size());
  for (Buffer& part : parts) {
    const std::size_t index = transfers.size();
    transfers.push_back(
        {{index < group.members.size() ? group.members[index] : -1, std::move(part)}});
  }
  return transfers;
}

RingName ring_of(const Group& group) { return {group.members, group.identity, group.is_of_actors}; }

class OrderedCollectives final : public Collectives {
 public:
  explicit OrderedCollectives(const CollectivesParts& parts)
      : parts_(parts),
        watchdog_(parts),
        call_log_(parts, watchdog_),
        point_to_point_(parts, watchdog_),
        host_(make_host_backend(parts)),
        device_(parts.device.memory() == MemoryKind::device ? make_nccl_backend(parts) : nullptr),
        scope_(parts.loop),
        ending_(parts.loop) {
    parts.system.ended().on_ready(ending_.bind([this] { end(); }));
  }

  Future<Buffer> all_gather(const Group& group, Buffer shard, Buffer whole, DType dtype,
                            CallOptions options) override {
    return submit({Operation::all_gather, group, std::move(options), dtype, Reduction::sum, 0,
                   whole, std::move(shard)},
                  whole);
  }

  Future<Buffer> reduce_scatter(const Group& group, Buffer whole, Buffer shard, DType dtype,
                                Reduction reduction, CallOptions options) override {
    return submit({Operation::reduce_scatter, group, std::move(options), dtype, reduction, 0,
                   std::move(whole), shard},
                  shard);
  }

  Future<Buffer> all_reduce(const Group& group, Buffer buffer, DType dtype, Reduction reduction,
                            CallOptions options) override {
    return submit({Operation::all_reduce, group, std::move(options), dtype, reduction, 0, buffer},
                  buffer);
  }

  Future<Buffer> broadcast(const Group& group, Buffer buffer, DType dtype, Rank root,
                           CallOptions options) override {
    return submit(
        {Operation::broadcast, group, std::move(options), dtype, Reduction::sum, root, buffer},
        buffer);
  }

  Future<Buffer> reduce(const Group& group, Buffer buffer, DType dtype, Reduction reduction,
                        Rank root, CallOptions options) override {
    return submit({Operation::reduce, group, std::move(options), dtype, reduction, root, buffer},
                  buffer);
  }

  Future<Ready> gather(const Group& group, Buffer shard, std::vector<Buffer> parts, DType dtype,
                       Rank root, CallOptions options) override {
    return submit({.operation = Operation::gather,
                   .group = group,
                   .options = std::move(options),
                   .dtype = dtype,
                   .root = root,
                   .shard = shard,
                   .sends = {{{root, shard}}},
                   .receives = by_member(group, std::move(parts))});
  }

  Future<Ready> scatter(const Group& group, std::vector<Buffer> parts, Buffer shard, DType dtype,
                        Rank root, CallOptions options) override {
    return submit({.operation = Operation::scatter,
                   .group = group,
                   .options = std::move(options),
                   .dtype = dtype,
                   .root = root,
                   .shard = shard,
                   .sends = by_member(group, std::move(parts)),
                   .receives = {{{root, shard}}}});
  }

  Future<Ready> all_to_all(const Group& group, std::vector<Buffer> sends,
                           std::vector<Buffer> receives, CallOptions options) override {
    return submit({.operation = Operation::all_to_all,
                   .group = group,
                   .options = std::move(options),
                   .sends = by_member(group, std::move(sends)),
                   .receives = by_member(group, std::move(receives))});
  }

  Future<> barrier(const Group& group, CallOptions options) override {
    return submit({Operation::barrier, group, std::move(options)}).done();
  }

  Future<Exchanged> exchange(const Group& group, std::vector<Transfer> sends,
                             std::vector<Transfer> receives, CallOptions options) override {
    Call call{.operation = Operation::exchange,
              .group = group,
              .options = std::move(options),
              .sends = untagged(sends),
              .receives = untagged(receives)};
    return submit(std::move(call)).then([receives = std::move(receives)](const Ready& ready) {
      Exchanged done{.ready = ready};
      for (const Transfer& each : receives) done.received.emplace_back(each.buffer).ready = ready;
      return done;
    });
  }

  Future<> send(const Group& group, TaggedMessage message) override {
    return point_to_point_.send(group, std::move(message));
  }

  Future<Rank> receive(const Group& group, TaggedMessage message) override {
    return point_to_point_.receive(group, std::move(message));
  }

  void retire(const Group& group) override {
    parts_.loop.assert_on_loop();
    if (!device_) return;
    last_on_device_.on_ready(scope_.bind([this, group] { device_->retire(group); }));
  }

  void add_gpu(Device& gpu) override {
    parts_.loop.assert_on_loop();
    invariant(!device_, "a rank has one GPU");
    device_ = make_nccl_backend({parts_.loop, parts_.system, parts_.fabric, gpu, parts_.timeline,
                                 parts_.rank, parts_.size, parts_.stall_timeout});
  }

  Future<> launched() const override {
    parts_.loop.assert_on_loop();
    return last_on_device_;
  }
  CallLog& call_log() override { return call_log_; }
  FlightRecorder& recorder() override { return recorder_; }

  std::uint64_t sent_bytes() const override {
    parts_.loop.assert_on_loop();
    return host_->sent_bytes() + point_to_point_.sent_bytes() +
           (device_ ? device_->sent_bytes() : 0);
  }

  void leave_all_but(std::vector<std::vector<Rank>> groups) override {
    call_log_.leave_all_but(std::move(groups));
    point_to_point_.leave();
  }

  Future<> close() override {
    call_log_.leave();
    point_to_point_.leave();
    return scope_.submit([this]() -> Future<> {
      if (pending_calls_ > 0) co_await idle_.future();
      co_await call_log_.verified();
    });
  }

 private:
  /// The calls of one group in one lane.
  struct Channel {
    std::uint64_t id = 0;
    std::uint64_t calls = 0;
    /// By sender and receiver.
    std::map<std::vector<Rank>, std::uint64_t> transfers;
    Future<> last_on_host;
    Future<> last_result;
  };

  Future<Buffer> submit(Call call, Buffer result) {
    return submit(std::move(call)).then([result = std::move(result)](const Ready& ready) mutable {
      result.ready = ready;
      return result;
    });
  }

  Future<Ready> submit(Call call) {
    parts_.loop.assert_on_loop();
    check_call(call, parts_.rank, parts_.size);
    const bool on_device = call.memory() == MemoryKind::device;
    if (on_device && !device_) {
      throw UsageError(fmt::format("{}: it got GPU memory, but rank {} computes on the CPU",
                                   call.name(), parts_.rank));
    }
    if (pending_calls_ == max_pending_calls) {
      throw UsageError(fmt::format("{}: rank {} has {} calls pending; wait for some", call.name(),
                                   parts_.rank, max_pending_calls));
    }
    const Promise<Ready> launched;
    if (cause_) {
      launched.fail(cause_);
      return launched.future();
    }

    const Lane lane = call.group.lane;
    const bool call_is_of_actors = call.group.is_of_actors;
    Channel& channel = channel_of(call.group);
    const Future<> matched = call.operation == Operation::exchange ? log_exchange(call, channel)
                                                                   : log_call(call, channel);
    const Future<> turn =
        std::exchange(on_device ? last_on_device_ : channel.last_on_host, launched.future().done());
    return scope_.run([&] {
      execute(std::move(call), turn, launched, matched);
      // A result usually waits until the call has matched the neighbour's. In the engine's lanes it
      // need not, since the engine verifies the whole log before each update.
      const bool is_checked_later =
          !call_is_of_actors &&
          (lane == Lane::gather || lane == Lane::reduce || lane == Lane::tensor);
      Future<Ready> result =
          deliver(launched.future(), is_checked_later ? Future<>() : matched, channel.last_result);
      channel.last_result = result.done();
      return result;
    });
  }

  Channel& channel_of(const Group& group) {
    const auto [place, is_new] = channels_.try_emplace(group);
    if (is_new) place->second.id = hash_of(group);
    return place->second;
  }

  /// Gives the call its tag, and enters it in the flight recorder and the call log. The future is
  /// ready once the neighbour's entry has matched.
  Future<> log_call(Call& call, Channel& channel) {
    std::string signature = encode_signature(call.signature());
    recorder_.begin(call.sequences.emplace_back(channel.id), call.group.members,
                    is_logged(call.group.lane), signature);
    call.tag = hash_of(channel.id, channel.calls++, hash_bytes(signature));
    for (auto* transfers : {&call.sends, &call.receives}) {
      for (TaggedTransfer& transfer : *transfers) transfer.tag = call.tag;
    }
    if (!is_logged(call.group.lane)) return {};
    Future<> matched = call_log_.append(
        ring_of(call.group), {LogEntry::Kind::collective, std::move(signature), parts_.rank});
    if (call.operation != Operation::all_to_all) return matched;
    // Its parts may have any size, so each pair compares those too.
    return when_all({matched, log_exchange(call, channel)});
  }

  /// Only the peers named take part, so each direction of each pair has a sequence of its own.
  Future<> log_exchange(Call& call, Channel& channel) {
    const MemoryKind memory = call.memory();
    std::vector<Future<>> matches;
    const auto log_transfer = [&](TaggedTransfer& transfer, const std::vector<Rank>& pair) {
      if (transfer.peer == parts_.rank) return;
      std::string signature =
          encode_signature(TransferSignature{pair[0], pair[1], memory, transfer.buffer.bytes});
      if (call.operation == Operation::exchange) {
        recorder_.begin(call.sequences.emplace_back(hash_of(channel.id, pair)), pair,
                        is_logged(call.group.lane), signature);
      }
      transfer.tag = hash_of(channel.id, channel.transfers[pair]++, hash_bytes(signature));
      if (!is_logged(call.group.lane)) return;
      matches.push_back(
          call_log_.append({pair, channel.id, call.group.is_of_actors},
                           {LogEntry::Kind::collective, std::move(signature), parts_.rank}));
    };
    for (TaggedTransfer& send : call.sends) log_transfer(send, {parts_.rank, send.peer});
    for (TaggedTransfer& receive : call.receives) {
      log_transfer(receive, {receive.peer, parts_.rank});
    }
    return when_all(matches);
  }

  Future<> execute(Call call, Future<> turn, Promise<Ready> launched, Future<> matched) {
    if (pending_calls_++ == 0) idle_ = {};
    std::optional<Watchdog::Watch> watch;
    try {
      co_await turn;  // Until then, an earlier call is watched.
      watch.emplace(watchdog_, [this, &call] { return describe_wait(call); }, call.options.timeout);
      if (call.options.after) co_await *call.options.after;
      const TimePoint begin = parts_.loop.now();
      const Launch launch =
          co_await (call.memory() == MemoryKind::device ? device_ : host_)->launch(call);
      if (launch.finished.ready()) launch.finished.get();
      launched.fulfil(launch.ready);
      co_await launch.finished;
      if (parts_.timeline.is_recording()) {
        parts_.timeline.record(
            {std::string(name_of(call.group.lane)), call.name(), begin, parts_.loop.now()});
      }
      co_await matched;
      for (const std::uint64_t sequence : call.sequences) recorder_.end(sequence);
      if (--pending_calls_ == 0) idle_.fulfil();
      co_return;
    } catch (...) {
      parts_.system.fail(std::current_exception());
    }
    // The call ends with all others, and with the first cause, which may not be its own.
    const Promise<> never;
    co_await never.future();
  }

  // Holds a result back until the call has matched, and the channel's earlier results are out.
  static Future<Ready> deliver(Future<Ready> launched, Future<> matched, Future<> earlier) {
    Ready ready = co_await launched;
    co_await matched;
    co_await earlier;
    co_return ready;
  }

  std::string describe_wait(const Call& call) {
    std::vector<Rank> peers = call.group.members;
    std::erase(peers, parts_.rank);
    if (call.operation == Operation::exchange) {
      std::erase_if(peers, [&call](Rank peer) {
        return std::ranges::count(call.sends, peer, &Transfer::peer) == 0 &&
               std::ranges::count(call.receives, peer, &Transfer::peer) == 0;
      });
    }
    const std::string what = describe_signature(encode_signature(call.signature()));
    if (peers.empty() || (call.options.after && !call.options.after->ready())) {
      return fmt::format("to start {}", what);
    }
    std::string text = fmt::format("in {} with {}", what, describe_ranks(peers));
    if (call.operation != Operation::exchange && is_logged(call.group.lane)) {
      text += "; " + call_log_.describe_neighbour(ring_of(call.group));
    }
    return text;
  }

  void end() {
    cause_ = parts_.system.ended().error();
    if (!cause_) {
      cause_ = std::make_exception_ptr(Error(fmt::format("rank {} has shut down", parts_.rank)));
    }
    scope_.cancel(cause_);
    call_log_.end(cause_);
    point_to_point_.end(cause_);
    if (device_) device_->end();
  }

  CollectivesParts parts_;
  Watchdog watchdog_;
  RingCallLog call_log_;
  PointToPoint point_to_point_;
  FlightRecorder recorder_{describe_signature};
  std::unique_ptr<Backend> host_;
  std::unique_ptr<Backend> device_;
  std::map<Group, Channel> channels_;
  Future<> last_on_device_;
  std::size_t pending_calls_ = 0;
  /// Settles when the count above next falls to 0.
  Promise<> idle_;
  std::exception_ptr cause_;
  Scope scope_;
  /// It cancels `scope_`, since no scope can cancel itself.
  Scope ending_;
};

}  // namespace

Group pair_in(const Group& group, Rank first, Rank second) {
  return {{first, second}, group.lane, hash_of(group), group.is_of_actors};
}

std::unique_ptr<Collectives> make_collectives(const CollectivesParts& parts) {
  return std::make_unique<OrderedCollectives>(parts);
}

}  // namespace stretto::detail::inline transports
