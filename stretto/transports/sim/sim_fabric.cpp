#include "stretto/transports/sim/sim_fabric.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace stretto::detail::inline transports {
namespace {

constexpr std::size_t buffered_bytes = 8192;

std::exception_ptr lost_error(Rank rank, Rank peer) {
  return std::make_exception_ptr(
      PeerError(fmt::format("rank {} lost rank {}: it was killed", rank, peer)));
}

}  // namespace

void SimFabric::post(Rank to, Packet packet) {
  std::size_t bytes = packet.bytes.size();
  for (Buffer& buffer : packet.buffers) {
    buffer = Buffer::copy_of(buffer.as<const std::byte>());
    bytes += buffer.bytes;
  }
  TimePoint& last = last_packet_[to];
  last = std::max(last, arrival(bytes));
  carry(to, last, [from = rank_, packet = std::move(packet)](SimFabric& there) mutable {
    there.deliver(from, std::move(packet));
  });
}

void SimFabric::attach(Receiver* receiver) {
  receiver_ = receiver;
  if (!unclaimed_ || unclaimed_->empty()) return unclaimed_.reset();
  loop_.post([this] {
    auto packets =
        std::exchange(unclaimed_, std::nullopt).value_or(decltype(unclaimed_)::value_type());
    for (auto& [from, packet] : packets) deliver(from, std::move(packet));
  });
}

void SimFabric::deliver(Rank from, Packet packet) {
  if (unclaimed_) {
    unclaimed_->emplace_back(from, std::move(packet));
  } else if (receiver_) {
    receiver_->receive(from, std::move(packet));
  }
}

Future<> SimFabric::send(Rank to, Tag tag, Buffer buffer) {
  if (network_.watcher) network_.watcher(rank_, to, buffer.bytes);
  const bool buffered =
      network_.options.buffer_sends && buffer.bytes <= buffered_bytes && !lost_.contains(to);
  const Offer offer{buffered ? Buffer::copy_of(buffer.as<const std::byte>()) : buffer, buffered};
  carry(to, arrival(buffer.bytes), [key = Key(rank_, tag), offer](SimFabric& there) {
    invariant(there.offers_.emplace(key, offer).second, "two sends in flight share a tag");
    there.match(key);
  });
  return buffered ? Future<>() : enter(sends_, {to, tag}, std::move(buffer));
}

Future<> SimFabric::receive(Rank from, Tag tag, Buffer buffer) {
  const Key key(from, tag);
  Future<> done = enter(receives_, key, std::move(buffer));
  match(key);
  return done;
}

void SimFabric::die() {
  if (dead_) return;
  for (SimFabric* other : network_.fabrics) {
    if (other == this) continue;
    carry(other->rank_, std::max(last_arrival_, arrival(0)),
          [rank = rank_](SimFabric& there) { there.lose(rank); });
  }
  dead_ = true;
}

void SimFabric::drop_transfers() {
  std::exchange(sends_, {});
  std::exchange(receives_, {});
}

SimFabric& SimFabric::peer(Rank rank) const {
  invariant(rank >= 0 && std::cmp_less(rank, network_.fabrics.size()) && rank != rank_,
            "a peer is another rank of the job");
  return *network_.fabrics[rank];
}

TimePoint SimFabric::arrival(std::size_t bytes) const {
  const SimulationOptions& options = network_.options;
  const std::chrono::duration<double> on_wire(static_cast<double>(bytes) /
                                              options.bytes_per_second);
  return loop_.now() + network_.event_queue.draw(options.min_latency, options.max_latency) +
         std::chrono::duration_cast<Duration>(on_wire);
}

void SimFabric::carry(Rank to, TimePoint when, std::function<void(SimFabric&)> work) {
  SimFabric& there = peer(to);
  if (dead_ || lost_.contains(to)) return;
  last_arrival_ = std::max(last_arrival_, when);
  there.loop_.post_at(when, [this, &there, work = std::move(work)] {
    if (!network_.cuts.contains(std::minmax(rank_, there.rank_))) work(there);
  });
}

Future<> SimFabric::enter(std::map<Key, Pending>& table, const Key& key, Buffer buffer) {
  const Promise<> done;
  if (lost_.contains(key.first)) {
    done.fail(lost_error(rank_, key.first));
  } else {
    invariant(table.emplace(key, Pending{std::move(buffer), done}).second,
              "two transfers in flight share a tag");
  }
  return done.future();
}

void SimFabric::match(const Key& key) {
  if (!offers_.contains(key) || !receives_.contains(key)) return;
  const Offer offer = offers_.extract(key).mapped();
  const Pending receive = receives_.extract(key).mapped();
  if (!offer.buffered) {
    carry(key.first, arrival(0), [sent = Key(rank_, key.second)](SimFabric& there) {
      if (const auto send = there.sends_.extract(sent)) send.mapped().done.fulfil();
    });
  }
  if (offer.buffer.bytes != receive.buffer.bytes) {
    receive.done.fail(std::make_exception_ptr(
        Error(fmt::format("rank {} expected {} bytes from rank {}, which sent another number",
                          rank_, receive.buffer.bytes, key.first))));
    return;
  }
  std::copy_n(offer.buffer.data, offer.buffer.bytes, receive.buffer.data);
  receive.done.fulfil();
}

void SimFabric::lose(Rank rank) {
  lost_.insert(rank);
  const auto with_rank = [rank](const auto& item) { return item.first.first == rank; };
  std::erase_if(offers_, with_rank);
  std::vector<Promise<>> failed;
  for (auto* table : {&sends_, &receives_}) {
    for (const auto& item : *table) {
      if (with_rank(item)) failed.push_back(item.second.done);
    }
    std::erase_if(*table, with_rank);
  }
  for (const Promise<>& done : failed) done.fail(lost_error(rank_, rank));
  if (receiver_) receiver_->lose(rank, "it was killed");
}

}  // namespace stretto::detail::inline transports
