#include "stretto/transports/tcp/star.hpp"

#include <cerrno>
#include <map>

#include <fmt/format.h>
#include <sys/socket.h>

#include "stretto/runtime/scope.hpp"

namespace stretto::detail::inline transports {
namespace {

// The hub keeps this many unauthenticated connections, plus one for each node. Beyond that, it
// closes the oldest.
constexpr std::size_t max_unauthenticated = 64;
constexpr Duration accept_retry = std::chrono::milliseconds(50);
constexpr Duration link_check_interval = std::chrono::seconds(1);

// A packet's bytes, then each of its buffers.
using Parts = std::vector<std::string>;

std::string to_frame(Packet packet) {
  Parts parts;
  parts.push_back(std::move(packet.bytes));
  for (const Buffer& buffer : packet.buffers) {
    invariant(buffer.kind == MemoryKind::host, "control messages hold host memory only");
    parts.emplace_back(reinterpret_cast<const char*>(buffer.data), buffer.bytes);
  }
  return wire::encode(parts).bytes;
}

Packet from_frame(std::string frame) {
  auto parts = wire::decode<Parts>({.bytes = std::move(frame)});
  wire::Reader::expect(!parts.empty(), "a frame without a packet");
  Packet packet{.bytes = std::move(parts.front())};
  for (const std::string& part : std::span(parts).subspan(1)) {
    packet.buffers.push_back(Buffer::copy_of(std::as_bytes(std::span(part))));
  }
  return packet;
}

class StarTransport final : public Transport {
 public:
  StarTransport(AsioLoop& loop, Star star) : loop_(loop), star_(std::move(star)), scope_(loop) {}

  void listen(Descriptor listener, std::optional<MissingSecretReport> missing_secret_report) {
    missing_secret_ = std::move(missing_secret_report);
    listener_.emplace(loop_, std::move(listener));
    scope_.post([this] { accept(); });
  }

  void connect_as(Rank node) { connect_as_ = node; }

  void attach(Receiver* receiver) override { receiver_ = receiver; }

  void post(Rank to, Packet packet) override {
    if (connect_as_)
      scope_.post([this, node = *std::exchange(connect_as_, {})] { connect_to_hub(node); });
    Peer& peer = peers_[to];
    if (peer.lost) return;
    peer.backlog.push_back(to_frame(std::move(packet)));
    scope_.run([&] { send_backlog(peer); });
  }

  Future<> flush() override {
    std::vector<Future<>> writes;
    for (const auto& [node, peer] : peers_) {
      if (!peer.backlog.empty()) writes.push_back(peer.backlog_sent.future());
      if (peer.connection) writes.push_back(peer.connection->flushed());
    }
    return when_all(writes);
  }

 private:
  struct Peer {
    bool claimed = false;
    bool is_announced = false;
    bool lost = false;
    /// Null until the handshake is over, and again once lost.
    std::shared_ptr<Connection> connection;
    std::vector<std::string> backlog;
    Promise<> backlog_sent;
  };

  // Asio's accept does not set close-on-exec, so a program that another thread starts could
  // inherit the socket.
  Future<> accept() {
    while (true) {
      const int socket = accept4(listener_->number(), nullptr, nullptr, SOCK_CLOEXEC);
      if (socket >= 0) {
        authenticate(Descriptor(socket));
        co_await scope_.sleep({});  // A flood of connections must not starve the loop.
      } else if (errno == EAGAIN) {
        co_await listener_->readable();
      } else {
        co_await scope_.sleep(accept_retry);
      }
    }
  }

  Future<> authenticate(Descriptor socket) {
    const auto connection = std::make_shared<Connection>(loop_, std::move(socket));
    const std::uint64_t arrival = ++arrivals_;
    unauthenticated_[arrival] = connection;
    if (unauthenticated_.size() >
        max_unauthenticated + std::min(star_.nodes, star_.max_live_nodes)) {
      unauthenticated_.extract(unauthenticated_.begin()).mapped()->close("too many callers");
    }
    Rank node = hub_node;
    std::vector<Secret> secrets(1, star_.secret);
    if (missing_secret_) secrets.push_back(missing_secret_->secret);
    const auto claim = [this, &node](std::size_t secret, Rank claimed) {
      node = claimed;
      if (node <= hub_node || node >= star_.nodes) return false;
      if (secret == 0) return !std::exchange(peers_[node].claimed, true);
      if (!std::exchange(peers_[node].is_announced, true)) lose_after_grace(node);
      return false;
    };
    const Future<> admitted = admit(*connection, std::move(secrets), claim);
    admitted.on_ready(scope_.bind([this, arrival] { unauthenticated_.erase(arrival); }));
    co_await with_deadline(*connection, admitted);
    serve(node, connection);
  }

  Future<> lose_after_grace(Rank node) {
    co_await scope_.sleep(missing_secret_->grace);
    if (!std::exchange(peers_[node].claimed, true)) lose(node, missing_secret_->reason);
  }

  Future<> connect_to_hub(Rank node) {
    try {
      const auto connection = std::make_shared<Connection>(loop_, star_.hub);
      co_await with_deadline(*connection, join_hub(*connection, star_.secret, node));
      watch_link(connection, serve(hub_node, connection));
    } catch (const std::exception& error) {
      lose(hub_node, error.what());
    }
  }

  // Without this, TCP would retransmit to a dead host for a quarter of an hour.
  Future<> watch_link(std::shared_ptr<Connection> connection, Future<> served) {
    while (!served.ready()) {
      if (connection->unanswered_for() > star_.link_timeout) {
        connection->close(fmt::format("no answer in {:g} s", to_seconds(star_.link_timeout)));
      }
      co_await scope_.sleep(link_check_interval);
    }
  }

  Future<> with_deadline(Connection& connection, Future<> handshake) {
    const Timer deadline = scope_.after(star_.handshake_timeout, [&] {
      connection.close(fmt::format("no answer in {:g} s", to_seconds(star_.handshake_timeout)));
    });
    co_await handshake;
  }

  Future<> serve(Rank node, std::shared_ptr<Connection> connection) {
    Peer& peer = peers_[node];
    peer.connection = connection;
    send_backlog(peer);
    connection->flushed().on_ready([sent = peer.backlog_sent] { sent.fulfil(); });
    try {
      while (true) {
        Packet packet = from_frame(co_await connection->receive(max_frame_bytes));
        if (receiver_ != nullptr) receiver_->receive(node, std::move(packet));
      }
    } catch (const Error& error) {
      connection->close(error.what());
      lose(node, error.what());
    }
  }

  static void send_backlog(Peer& peer) {
    if (!peer.connection) return;
    for (std::string& frame : std::exchange(peer.backlog, {})) {
      if (frame.size() > max_frame_bytes) {
        peer.connection->close(fmt::format("a message of {} bytes is over the limit of {}",
                                           frame.size(), max_frame_bytes));
      } else {
        peer.connection->send(std::move(frame));
      }
    }
  }

  void lose(Rank node, const std::string& reason) {
    Peer& peer = peers_[node];
    peer.lost = true;
    peer.connection.reset();
    peer.backlog.clear();
    peer.backlog_sent.fulfil();
    if (receiver_ != nullptr) receiver_->lose(node, reason);
  }

  AsioLoop& loop_;
  Star star_;
  Receiver* receiver_ = nullptr;
  std::optional<Watched> listener_;
  std::optional<MissingSecretReport> missing_secret_;
  /// A spoke's own node number, until it has connected to the hub.
  std::optional<Rank> connect_as_;
  std::map<Rank, Peer> peers_;
  std::map<std::uint64_t, std::shared_ptr<Connection>> unauthenticated_;
  std::uint64_t arrivals_ = 0;
  Scope scope_;
};

}  // namespace

std::unique_ptr<Transport> make_hub(AsioLoop& loop, const Star& star, Descriptor listener,
                                    std::optional<MissingSecretReport> missing_secret_report) {
  auto hub = std::make_unique<StarTransport>(loop, star);
  hub->listen(std::move(listener), std::move(missing_secret_report));
  return hub;
}

std::unique_ptr<Transport> make_spoke(AsioLoop& loop, const Star& star, Rank node) {
  auto spoke = std::make_unique<StarTransport>(loop, star);
  spoke->connect_as(node);
  return spoke;
}

}  // namespace stretto::detail::inline transports
