#include "stretto/transports/links/watched_links.hpp"

#include <algorithm>
#include <string_view>

namespace stretto::detail::inline transports {
namespace {

/// No packet of a System is this.
constexpr std::string_view heartbeat = "\xff";
/// A link counts as working if it carries this much, shared with others as it may be.
constexpr double least_bytes_per_second = 4e6;

}  // namespace

void WatchedLinks::start(Duration interval, Duration timeout, Suspect suspect) {
  interval_ = interval;
  timeout_ = timeout;
  suspect_ = std::move(suspect);
  last_beat_ = steady_since_ = loop_.now();
  beat();
}

void WatchedLinks::stop() {
  next_beat_ = {};
  suspect_ = nullptr;
}

Duration WatchedLinks::patience_of(const Link& link) const {
  const std::chrono::duration<double> transfer(static_cast<double>(link.largest_bytes) /
                                               least_bytes_per_second);
  return std::max(timeout_, std::chrono::duration_cast<Duration>(transfer));
}

void WatchedLinks::beat() {
  if (!is_on_time()) steady_since_ = loop_.now();
  last_beat_ = loop_.now();
  for (const auto& [peer, link] : links_) {
    inner_->post(peer, {.bytes = std::string(heartbeat)});
    link->silence += interval_;
    if (link->silence > patience_of(*link)) suspect_(peer, link->silence);
  }
  next_beat_ = loop_.call_at(last_beat_ + interval_, [this] { beat(); });
}

bool WatchedLinks::has_been_sending(Rank peer, Duration silence) const {
  const auto found = links_.find(peer);
  const Duration patience = found == links_.end() ? timeout_ : patience_of(*found->second);
  return suspect_ && is_on_time() && std::min(silence, loop_.now() - steady_since_) >= patience;
}

const std::shared_ptr<WatchedLinks::Link>& WatchedLinks::link_for(Rank peer, std::size_t bytes) {
  std::shared_ptr<Link>& link = links_[peer];
  if (!link) link = std::make_shared<Link>();
  link->largest_bytes = std::max(link->largest_bytes, bytes);
  return link;
}

void WatchedLinks::attach(Transport::Receiver* receiver) {
  receiver_ = receiver;
  inner_->attach(receiver ? this : nullptr);
}

void WatchedLinks::post(Rank to, Packet packet) {
  std::size_t bytes = packet.bytes.size();
  for (const Buffer& buffer : packet.buffers) bytes += buffer.bytes;
  link_for(to, bytes);
  inner_->post(to, std::move(packet));
}

Future<> WatchedLinks::send(Rank to, Tag tag, Buffer buffer) {
  link_for(to, buffer.bytes);
  return inner_->send(to, tag, std::move(buffer));
}

Future<> WatchedLinks::receive(Rank from, Tag tag, Buffer buffer) {
  const std::shared_ptr<Link> link = link_for(from, buffer.bytes);
  Future<> done = inner_->receive(from, tag, std::move(buffer));
  done.on_ready([link] { link->silence = {}; });
  return done;
}

void WatchedLinks::receive(Rank from, Packet packet) {
  link_for(from, 0)->silence = {};
  if (packet.bytes != heartbeat) receiver_->receive(from, std::move(packet));
}

void WatchedLinks::lose(Rank peer, const std::string& reason) {
  links_.erase(peer);
  receiver_->lose(peer, reason);
}

void WatchedLinks::replace(Rank peer, const std::string& reason) {
  links_.erase(peer);
  receiver_->replace(peer, reason);
}

}  // namespace stretto::detail::inline transports
