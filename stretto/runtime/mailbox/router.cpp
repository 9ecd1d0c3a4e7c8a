#include "stretto/runtime/mailbox/router.hpp"

#include <variant>

#include <fmt/format.h>

#include "stretto/runtime/mailbox/registry.hpp"

namespace stretto::detail::inline runtime {

// A packet is one of these heads, then the encoded message or reply.
struct Router::EnvelopeHeader {
  std::string name;
  std::uint64_t type;
  std::uint64_t cost_bytes;
  std::uint64_t request;
};

struct Router::ReplyHead {
  std::uint64_t request;
  std::optional<std::string> error;
  bool refused;
};

struct Router::RoomHead {
  std::string name;
  std::uint64_t bytes;
};

Router::Router(Registry& registry, Transport* transport)
    : registry_(registry), transport_(transport) {
  if (transport_) transport_->attach(this);
}

Router::~Router() {
  if (transport_) transport_->attach(nullptr);
}

std::uint64_t Router::track(const Address& to, const Envelope& request, TimePoint deadline) {
  registry_.loop().assert_on_loop();
  const std::uint64_t id = ++last_request_;
  const Promise<Payload>& reply = *request.reply;
  Timer timer = registry_.loop().call_at(deadline, [=, this, timeout = request.timeout] {
    reply.fail(std::make_exception_ptr(
        TimeoutError(fmt::format("rank {} waited {:g} s for a reply from {:?} on rank {}",
                                 registry_.rank(), to_seconds(timeout), to.name, to.rank))));
  });
  requests_.emplace(id, OpenRequest{to.rank, reply, std::move(timer)});
  reply.future().on_ready(registry_.scope().bind([this, id] { requests_.erase(id); }));
  return id;
}

template <class Head>
void Router::post(Rank to, Head head, Packet&& body) {
  if (lost_.contains(to)) return;
  const std::variant<EnvelopeHeader, ReplyHead, RoomHead> any(std::move(head));
  constexpr std::size_t usual_head_bytes = 96;
  Packet front;
  front.bytes.reserve(usual_head_bytes + body.bytes.size());
  wire::Writer(&front).write(any);
  body.bytes = std::move(front.bytes.append(body.bytes));
  transport_->post(to, std::move(body));
}

bool Router::forward(const Address& to, Envelope&& envelope, std::uint64_t request) {
  registry_.loop().assert_on_loop();
  if (const auto lost = lost_.find(to.rank); lost != lost_.end()) {
    if (envelope.reply) envelope.reply->fail(lost->second);
    return false;
  }
  post(to.rank, EnvelopeHeader{to.name, envelope.type, envelope.cost_bytes, request},
       std::move(envelope.payload.packet));
  return true;
}

Future<> Router::flush() {
  registry_.loop().assert_on_loop();
  return transport_ ? transport_->flush() : Future<>();
}

void Router::fail_requests(const std::exception_ptr& cause) {
  registry_.loop().assert_on_loop();
  for (const auto& [id, request] : std::exchange(requests_, {})) request.reply.fail(cause);
}

void Router::receive(Rank from, Packet packet) {
  registry_.loop().assert_on_loop();
  try {
    wire::Reader reader(packet);
    const auto head = reader.read<std::variant<EnvelopeHeader, ReplyHead, RoomHead>>();
    packet.bytes.erase(0, reader.position());
    std::visit([&](const auto& held) { accept(from, held, std::move(packet)); }, head);
  } catch (const Error& error) {
    registry_.fail(
        std::make_exception_ptr(Error(fmt::format("from rank {}: {}", from, error.what()))));
  }
}

void Router::accept(Rank from, const EnvelopeHeader& head, Packet&& body) {
  Envelope envelope{.type = head.type, .payload = {.packet = std::move(body)}};
  if (head.request != 0) {
    const Future<Payload> reply = envelope.reply.emplace().future();
    reply.on_ready(registry_.scope().bind(
        [this, from, request = head.request, reply] { answer(from, request, reply); }));
  }
  const Address key{from, head.name};
  auto found = inlets_.find(key);
  if (found == inlets_.end()) {
    found = inlets_.emplace(key, Inlet{*this, from, registry_.cell(head.name)}).first;
  }
  Inlet& inlet = found->second;
  inlet.cell.deliver(
      {std::move(envelope), from, [&inlet, bytes = head.cost_bytes] { inlet.return_room(bytes); }});
}

void Router::answer(Rank to, std::uint64_t request, const Future<Payload>& reply) {
  ReplyHead head{.request = request};
  Packet body;
  try {
    body = reply.get().packet;
  } catch (const Refusal& refusal) {
    head.error = refusal.what();
    head.refused = true;
  } catch (...) {
    head.error = message_of(std::current_exception());
  }
  post(to, std::move(head), std::move(body));
}

void Router::accept(Rank from, const ReplyHead& head, Packet&& body) {
  const auto open = requests_.find(head.request);
  if (open == requests_.end() || open->second.to != from) return;  // It timed out.
  const Promise<Payload>& reply = open->second.reply;
  if (!head.error) {
    reply.fulfil({.packet = std::move(body)});
  } else if (head.refused) {
    reply.fail(std::make_exception_ptr(Refusal(*head.error)));
  } else {
    reply.fail(std::make_exception_ptr(PeerError(fmt::format("rank {}: {}", from, *head.error))));
  }
}

// Room goes back in halves of a mailbox. A sender waits only with a whole mailbox unhandled, so
// it never waits for room that is held back here.
void Router::Inlet::return_room(std::size_t bytes) {
  owed_bytes += bytes;
  if (owed_bytes >= router.registry_.options().mailbox_bytes / 2) {
    router.post(from, RoomHead{cell.address().name, std::exchange(owed_bytes, 0)}, {});
  }
}

void Router::accept(Rank from, const RoomHead& head, Packet&& /*body*/) {
  registry_.outbox({from, head.name})->release(head.bytes);
}

void Router::lose(Rank peer, const std::string& reason) {
  registry_.loop().assert_on_loop();
  const auto error = std::make_exception_ptr(
      PeerError(fmt::format("rank {} lost rank {}: {}", registry_.rank(), peer, reason)));
  lost_.emplace(peer, error);
  for (const auto& [id, request] : requests_) {
    if (request.to == peer) request.reply.fail(error);
  }
  registry_.report_lost(peer, reason);
}

}  // namespace stretto::detail::inline runtime
