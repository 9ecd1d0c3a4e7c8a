#include "stretto/transports/collectives/point_to_point.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/transports/collectives/call.hpp"

namespace stretto::detail::inline transports {
namespace {

constexpr const char* messages_actor_name = "stretto.point_to_point";

Fabric::Tag tag_of_offer(std::uint64_t number) { return hash_of(std::string("offer"), number); }

std::string describe_message(std::uint64_t bytes, const std::string& label, int tag) {
  return fmt::format("{} bytes{}{}", bytes, label.empty() ? "" : " of " + label,
                     tag == 0 ? "" : fmt::format(" with tag {}", tag));
}

std::string describe_side(const TaggedMessage& message, bool is_send) {
  return fmt::format("{} of {} {} {}", is_send ? "send" : "receive",
                     describe_message(message.buffer.bytes, message.label, message.tag),
                     is_send ? "to" : "from",
                     message.peer ? fmt::format("rank {}", *message.peer) : "any rank");
}

}  // namespace

class PointToPoint::PointToPointActor final : public Actor {
 public:
  using Accepts = Messages<Notice>;

  explicit PointToPointActor(std::weak_ptr<PointToPoint*> owner) : owner_(std::move(owner)) {}

  void handle(Notice notice) {
    if (const auto owner = owner_.lock()) (*owner)->on_notice(sender(), std::move(notice));
  }

 protected:
  void on_peer_lost(Rank peer, const std::string& reason) override {
    if (const auto owner = owner_.lock()) (*owner)->on_gone(peer, "was lost: " + reason);
  }

 private:
  std::weak_ptr<PointToPoint*> owner_;
};

PointToPoint::PointToPoint(const CollectivesParts& parts, Watchdog& watchdog)
    : parts_(parts), watchdog_(watchdog), scope_(parts.loop) {
  parts.system.spawn<PointToPointActor>(messages_actor_name, self_);
}

Future<> PointToPoint::send(const Group& group, TaggedMessage message) {
  const OpenPointer send = open(group, std::move(message), /*is_send=*/true);
  const TaggedMessage& sent = send->message;
  const Rank peer = sent.peer.value();
  if (is_hopeless(*send)) std::rethrow_exception(absence(*send));
  const std::uint64_t number = ++offers_made_;
  sends_.emplace(number, send);
  notify(peer, {Offer{{hash_of(group), sent.tag}, number, sent.buffer.bytes, sent.label}});
  sent_bytes_ += sent.buffer.bytes;
  // If the transfer fails, the peer is lost, and on_gone() hears of that.
  parts_.fabric.send(peer, tag_of_offer(number), sent.buffer);
  return send->done.future().done();
}

Future<Rank> PointToPoint::receive(const Group& group, TaggedMessage message) {
  const OpenPointer receive = open(group, std::move(message), /*is_send=*/false);
  const std::optional<Rank> peer = receive->message.peer;
  const Key key{hash_of(group), receive->message.tag};
  const auto [first, last] = offers_.equal_range(key);
  const auto offer = std::find_if(
      first, last, [&](const auto& each) { return !peer || *peer == each.second.first; });
  if (offer != last) {
    auto taken = offers_.extract(offer);
    pair(receive, taken.mapped().first, std::move(taken.mapped().second));
  } else {
    if (!peer) std::erase(receive->senders = group.members, parts_.rank);
    if (is_hopeless(*receive)) std::rethrow_exception(absence(*receive));
    for (const Rank sender : peer ? std::vector{*peer} : receive->senders) {
      if (!contacts_.contains(sender)) notify(sender, {Expecting{}});
    }
    receives_.emplace(key, receive);
  }
  return receive->done.future();
}

PointToPoint::OpenPointer PointToPoint::open(const Group& group, TaggedMessage message,
                                             bool is_send) {
  parts_.loop.assert_on_loop();
  if (cause_) std::rethrow_exception(cause_);
  check_members(group.members, parts_.rank, parts_.size);
  const auto refuse = [&](std::string_view fault) {
    throw UsageError(fmt::format("{}: {}", describe_side(message, is_send), fault));
  };
  if (message.peer
          ? *message.peer == parts_.rank || std::ranges::count(group.members, *message.peer) == 0
          : is_send) {
    refuse("that is not another member of the group");
  }
  if (message.buffer.kind != MemoryKind::host) refuse("it takes only host memory");
  if (has_left_) refuse("this rank has left the job");
  if (sends_.size() + receives_.size() >= max_pending_calls) {
    refuse(fmt::format("{} messages are pending; wait for some", max_pending_calls));
  }
  auto opened = std::make_shared<Open>();
  opened->is_send = is_send;
  opened->message = std::move(message);
  opened->message.awaited.on_ready(scope_.bind([this, weak = std::weak_ptr(opened)] {
    const OpenPointer own = weak.lock();
    if (!own || own->done.future().ready() || own->message.awaited.error()) return;
    own->watch.emplace(
        watchdog_, [this, &open = *own] { return describe_wait(open); }, own->message.timeout);
  }));
  return opened;
}

void PointToPoint::settle(Open& open, const std::exception_ptr& error) {
  open.watch.reset();
  error ? open.done.fail(error) : open.done.fulfil(open.message.peer.value());
}

void PointToPoint::pair(const OpenPointer& receive, Rank from, Offer offer) {
  receive->message.peer = from;
  const Future<> fetched = scope_.run([&] { return fetch(receive->message, std::move(offer)); });
  fetched.on_ready([receive, fetched] { settle(*receive, fetched.error()); });
}

Future<> PointToPoint::fetch(const TaggedMessage& wanted, Offer offer) {
  const Rank from = wanted.peer.value();
  if (offer.bytes != wanted.buffer.bytes || offer.label != wanted.label) {
    const auto mismatch = std::make_exception_ptr(
        Error(fmt::format("ranks diverged: rank {} called send of {} where rank {} called {}", from,
                          describe_message(offer.bytes, offer.label, wanted.tag), parts_.rank,
                          describe_side(wanted, false))));
    parts_.system.fail(mismatch);
    std::rethrow_exception(mismatch);
  }
  co_await parts_.fabric.receive(from, tag_of_offer(offer.number), wanted.buffer);
  notify(from, {Received{offer.number}});
}

void PointToPoint::notify(Rank peer, Notice notice) {
  contacts_.insert(peer);
  parts_.system.find<PointToPointActor>(peer, messages_actor_name).send(std::move(notice));
}

void PointToPoint::on_notice(Rank from, Notice notice) {
  if (cause_) return;
  if (contacts_.insert(from).second && has_left_) notify(from, {Left{}});
  if (auto* offer = std::get_if<Offer>(&notice.news)) {
    on_offer(from, std::move(*offer));
  } else if (const auto* received = std::get_if<Received>(&notice.news)) {
    if (const auto send = sends_.extract(received->number)) settle(*send.mapped(), nullptr);
  } else if (std::holds_alternative<Left>(notice.news)) {
    on_gone(from, "left the job");
  }
}

void PointToPoint::on_offer(Rank from, Offer offer) {
  const Key key = offer.key;
  const auto [first, last] = receives_.equal_range(key);
  const auto found = std::find_if(first, last, [from](const auto& each) {
    return each.second->message.peer.value_or(from) == from;
  });
  if (found == last) {
    offers_.emplace(key, std::pair(from, std::move(offer)));
    return;
  }
  pair(receives_.extract(found).mapped(), from, std::move(offer));
}

void PointToPoint::on_gone(Rank peer, const std::string& what) {
  gone_.emplace(peer, what);
  // Settling runs the caller's code, which may post another message, so that comes last.
  std::vector<OpenPointer> hopeless;
  const auto take = [&](const auto& each) {
    if (!is_hopeless(*each.second)) return false;
    hopeless.push_back(each.second);
    return true;
  };
  std::erase_if(sends_, take);
  std::erase_if(receives_, take);
  for (const OpenPointer& open : hopeless) settle(*open, absence(*open));
}

void PointToPoint::leave() {
  parts_.loop.assert_on_loop();
  if (std::exchange(has_left_, true)) return;
  for (const Rank peer : contacts_) notify(peer, {Left{}});
}

void PointToPoint::end(const std::exception_ptr& cause) {
  parts_.loop.assert_on_loop();
  cause_ = cause;
  scope_.cancel(cause);
  for (const auto& [number, send] : std::exchange(sends_, {})) settle(*send, cause);
  for (const auto& [key, receive] : std::exchange(receives_, {})) settle(*receive, cause);
}

bool PointToPoint::is_hopeless(const Open& open) const {
  const auto is_gone = [this](Rank rank) { return gone_.contains(rank); };
  return open.message.peer ? is_gone(*open.message.peer)
                           : std::ranges::all_of(open.senders, is_gone);
}

std::exception_ptr PointToPoint::absence(const Open& open) const {
  const std::optional<Rank> peer = open.message.peer;
  return std::make_exception_ptr(PeerError(fmt::format(
      "rank {} called {}, but {}", parts_.rank, describe_side(open.message, open.is_send),
      peer ? fmt::format("rank {} {}", *peer, gone_.at(*peer))
           : "no other rank of the group is left")));
}

std::string PointToPoint::describe_wait(const Open& open) const {
  std::string text = "in " + describe_side(open.message, open.is_send);
  for (const auto& [key, unpaired] : offers_) {
    const auto& [from, offer] = unpaired;
    if (open.message.peer.value_or(from) != from) continue;
    return fmt::format("{}; rank {} has called send of {}, which nothing receives", text, from,
                       describe_message(offer.bytes, offer.label, key.second));
  }
  return text;
}

}  // namespace stretto::detail::inline transports
