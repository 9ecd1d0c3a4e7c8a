#include "stretto/transports/links/faulty_links.hpp"

#include <algorithm>

namespace stretto::detail::inline transports {

void FaultyLinks::impair(const LinkFault& fault) {
  loop_.assert_on_loop();
  for (const Rank peer : fault.peers) {
    Link& link = links_[peer];
    link.paused_until = std::max(link.paused_until, loop_.now() + fault.pause);
    link.latency += fault.latency;
    if (fault.cuts) cut_.insert(peer);
  }
}

void FaultyLinks::attach(Transport::Receiver* receiver) {
  receiver_ = receiver;
  inner_->attach(receiver ? this : nullptr);
}

void FaultyLinks::carry(Rank to, std::function<void()> leave) {
  const auto found = links_.find(to);
  if (found == links_.end()) return leave();
  Link& link = found->second;
  link.held.emplace_back(std::max(link.paused_until, loop_.now()) + link.latency, std::move(leave));
  if (link.held.size() == 1) release_due(link);
}

void FaultyLinks::release_due(Link& link) {
  for (; !link.held.empty() && link.held.front().first <= loop_.now(); link.held.pop_front()) {
    link.held.front().second();
  }
  if (link.held.empty()) return;
  link.release = loop_.call_at(link.held.front().first, [this, &link] { release_due(link); });
}

void FaultyLinks::post(Rank to, Packet packet) {
  if (cut_.contains(to)) return;
  carry(to,
        [this, to, packet = std::move(packet)]() mutable { inner_->post(to, std::move(packet)); });
}

Future<> FaultyLinks::flush() {
  std::vector<Future<>> released;
  for (const auto& [peer, link] : links_) {
    const Promise<> has_left;
    released.push_back(has_left.future());
    carry(peer, [has_left] { has_left.fulfil(); });
  }
  return when_all(released).then([this] { return inner_->flush(); });
}

Future<> FaultyLinks::send(Rank to, Tag tag, Buffer buffer) {
  if (cut_.contains(to)) return never();
  const Promise<> done;
  carry(to, [=, this] { done.fulfil_with([&] { return inner_->send(to, tag, buffer); }); });
  return done.future();
}

Future<> FaultyLinks::receive(Rank from, Tag tag, Buffer buffer) {
  return cut_.contains(from) ? never() : inner_->receive(from, tag, std::move(buffer));
}

void FaultyLinks::receive(Rank from, Packet packet) {
  if (!cut_.contains(from)) receiver_->receive(from, std::move(packet));
}

void FaultyLinks::lose(Rank peer, const std::string& reason) {
  if (!cut_.contains(peer)) receiver_->lose(peer, reason);
}

void FaultyLinks::replace(Rank peer, const std::string& reason) {
  if (!cut_.contains(peer)) receiver_->replace(peer, reason);
}

}  // namespace stretto::detail::inline transports
