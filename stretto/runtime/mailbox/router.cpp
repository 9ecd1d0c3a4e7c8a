#include "stretto/runtime/mailbox/router.hpp"

#include <variant>

#include <fmt/format.h>

#include "stretto/runtime/mailbox/registry.hpp"

namespace stretto::detail::inline runtime {

// A packet is one of these headers, then the encoded message or reply.
struct Router::EnvelopeHeader {
  std::string name;
  std::uint64_t type;
  std::uint64_t cost_bytes;
  std::uint64_t request;
};

struct Router::ReplyHeader {
  std::uint64_t request;
  std::optional<std::string> error;
  bool refused;
};

struct Router::CreditHeader {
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

template <class Header>
void Router::post(Rank to, Header header, Packet&& body) {
  if (lost_.contains(to)) return;
  const std::variant<EnvelopeHeader, ReplyHeader, CreditHeader> any(std::move(header));
  constexpr std::size_t usual_header_bytes = 96;
  Packet front;
  front.bytes.reserve(usual_header_bytes + body.bytes.size());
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
    const auto header = reader.read<std::variant<EnvelopeHeader, ReplyHeader, CreditHeader>>();
    packet.bytes.erase(0, reader.position());
    std::visit([&](const auto& held) { accept(from, held, std::move(packet)); }, header);
  } catch (const Error& error) {
    registry_.fail(
        std::make_exception_ptr(Error(fmt::format("from rank {}: {}", from, error.what()))));
  }
}

void Router::accept(Rank from, const EnvelopeHeader& header, Packet&& body) {
  Envelope envelope{.type = header.type, .payload = {.packet = std::move(body)}};
  const std::uint32_t process = process_of(from);
  if (header.request != 0) {
    const Future<Payload> reply = envelope.reply.emplace().future();
    reply.on_ready(registry_.scope().bind([this, from, process, request = header.request, reply] {
      if (process == process_of(from)) answer(from, request, reply);
    }));
  }
  const Address key{from, header.name};
  auto found = accounts_.find(key);
  if (found == accounts_.end()) {
    found = accounts_.emplace(key, CreditAccount{*this, from, registry_.cell(header.name)}).first;
  }
  CreditAccount& account = found->second;
  account.cell.deliver({std::move(envelope), from, [&account, bytes = header.cost_bytes, process] {
                          account.return_credit(bytes, process);
                        }});
}

void Router::answer(Rank to, std::uint64_t request, const Future<Payload>& reply) {
  ReplyHeader header{.request = request};
  Packet body;
  try {
    body = reply.get().packet;
  } catch (const Refusal& refusal) {
    header.error = refusal.what();
    header.refused = true;
  } catch (...) {
    header.error = message_of(std::current_exception());
  }
  post(to, std::move(header), std::move(body));
}

void Router::accept(Rank from, const ReplyHeader& header, Packet&& body) {
  const auto open = requests_.find(header.request);
  if (open == requests_.end() || open->second.to != from) return;  // It timed out.
  const Promise<Payload>& reply = open->second.reply;
  if (!header.error) {
    reply.fulfil({.packet = std::move(body)});
  } else if (header.refused) {
    reply.fail(std::make_exception_ptr(Refusal(*header.error)));
  } else {
    reply.fail(std::make_exception_ptr(PeerError(fmt::format("rank {}: {}", from, *header.error))));
  }
}

// Credit goes back in batches of half a mailbox. A sender waits only when it has a whole mailbox
// unhandled, so it never waits for credit that is held back here.
void Router::CreditAccount::return_credit(std::size_t bytes, std::uint32_t process) {
  if (process != router.process_of(from)) return;
  owed_bytes += bytes;
  if (owed_bytes >= router.registry_.options().mailbox_bytes / 2) {
    router.post(from, CreditHeader{cell.address().name, std::exchange(owed_bytes, 0)}, {});
  }
}

void Router::accept(Rank from, const CreditHeader& header, Packet&& /*body*/) {
  registry_.outbox({from, header.name})->release(header.bytes);
}

std::uint32_t Router::process_of(Rank rank) const {
  const auto found = replaced_.find(rank);
  return found == replaced_.end() ? 0 : found->second;
}

void Router::replace(Rank peer, const std::string& reason) {
  registry_.loop().assert_on_loop();
  ++replaced_[peer];
  for (auto& [name, account] : accounts_) {
    if (account.from == peer) account.owed_bytes = 0;
  }
  report_loss(peer, reason);
}

void Router::lose(Rank peer, const std::string& reason) {
  registry_.loop().assert_on_loop();
  lost_.emplace(peer, loss_of(peer, reason));
  report_loss(peer, reason);
}

std::exception_ptr Router::loss_of(Rank peer, const std::string& reason) const {
  return std::make_exception_ptr(
      PeerError(fmt::format("rank {} lost rank {}: {}", registry_.rank(), peer, reason)));
}

void Router::report_loss(Rank peer, const std::string& reason) {
  const std::exception_ptr error = loss_of(peer, reason);
  for (const auto& [id, request] : requests_) {
    if (request.to == peer) request.reply.fail(error);
  }
  registry_.report_lost(peer, reason);
}

}  // namespace stretto::detail::inline runtime
