#include "stretto/transports/tcp/star.hpp"

#include <cerrno>
#include <map>

#include <fmt/format.h>
#include <sys/socket.h>

#include "stretto/runtime/scope.hpp"

namespace stretto::detail::inline transports {
namespace {

// Unproved connections that the hub keeps, beyond one for each node. The oldest makes way.
constexpr std::size_t max_strangers = 64;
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

  void listen(Descriptor listener, std::optional<Doorbell> doorbell) {
    doorbell_ = std::move(doorbell);
    listener_.emplace(loop_, std::move(listener));
    scope_.post([this] { accept(); });
  }

  void call_as(Rank node) { caller_ = node; }

  void attach(Receiver* receiver) override { receiver_ = receiver; }

  void post(Rank to, Packet packet) override {
    if (caller_) scope_.post([this, node = *std::exchange(caller_, {})] { visit_hub(node); });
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
    bool has_rung = false;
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
        greet(Descriptor(socket));
        co_await scope_.sleep({});  // A flood of callers must not starve the loop.
      } else if (errno == EAGAIN) {
        co_await listener_->readable();
      } else {
        co_await scope_.sleep(accept_retry);
      }
    }
  }

  Future<> greet(Descriptor socket) {
    const auto connection = std::make_shared<Connection>(loop_, std::move(socket));
    const std::uint64_t arrival = ++arrivals_;
    strangers_[arrival] = connection;
    if (strangers_.size() > max_strangers + std::min(star_.nodes, star_.crowd)) {
      strangers_.extract(strangers_.begin()).mapped()->close("too many callers");
    }
    Rank node = hub_node;
    std::vector<Secret> secrets(1, star_.secret);
    if (doorbell_) secrets.push_back(doorbell_->secret);
    const auto claim = [this, &node](std::size_t secret, Rank claimed) {
      node = claimed;
      if (node <= hub_node || node >= star_.nodes) return false;
      if (secret == 0) return !std::exchange(peers_[node].claimed, true);
      if (!std::exchange(peers_[node].has_rung, true)) answer_doorbell(node);
      return false;
    };
    const Future<> admitted = admit(*connection, std::move(secrets), claim);
    admitted.on_ready(scope_.bind([this, arrival] { strangers_.erase(arrival); }));
    co_await in_time(*connection, admitted);
    serve(node, connection);
  }

  Future<> answer_doorbell(Rank node) {
    co_await scope_.sleep(doorbell_->grace);
    if (!std::exchange(peers_[node].claimed, true)) lose(node, doorbell_->reason);
  }

  Future<> visit_hub(Rank node) {
    try {
      const auto connection = std::make_shared<Connection>(loop_, star_.hub);
      co_await in_time(*connection, introduce(*connection, star_.secret, node));
      watch_link(connection, serve(hub_node, connection));
    } catch (const std::exception& error) {
      lose(hub_node, error.what());
    }
  }

  // TCP alone would try for a quarter of an hour.
  Future<> watch_link(std::shared_ptr<Connection> connection, Future<> served) {
    while (!served.ready()) {
      if (connection->unanswered_for() > star_.link_timeout) {
        connection->close(fmt::format("no answer in {:g} s", to_seconds(star_.link_timeout)));
      }
      co_await scope_.sleep(link_check_interval);
    }
  }

  Future<> in_time(Connection& connection, Future<> handshake) {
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
  std::optional<Doorbell> doorbell_;
  /// A spoke's own number, until it has called the hub.
  std::optional<Rank> caller_;
  std::map<Rank, Peer> peers_;
  std::map<std::uint64_t, std::shared_ptr<Connection>> strangers_;
  std::uint64_t arrivals_ = 0;
  Scope scope_;
};

}  // namespace

std::unique_ptr<Transport> make_hub(AsioLoop& loop, const Star& star, Descriptor listener,
                                    std::optional<Doorbell> doorbell) {
  auto hub = std::make_unique<StarTransport>(loop, star);
  hub->listen(std::move(listener), std::move(doorbell));
  return hub;
}

std::unique_ptr<Transport> make_spoke(AsioLoop& loop, const Star& star, Rank node) {
  auto spoke = std::make_unique<StarTransport>(loop, star);
  spoke->call_as(node);
  return spoke;
}

}  // namespace stretto::detail::inline transports
