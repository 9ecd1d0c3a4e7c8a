#include "tests/actors/played_network.hpp"

#include <array>

namespace stretto::detail {
namespace {

constexpr int hub_side = 0;
constexpr int spoke_side = 1;

}  // namespace

struct PlayedNetwork::Socket {
  Process& process;
  Transport::Receiver* receiver = nullptr;
  bool is_closed = false;
  bool is_silent = false;
  /// By the peer's node, and null once that is lost.
  std::map<Rank, std::shared_ptr<Connection>> connections;
  /// What a hub has for nodes that have not come yet.
  std::map<Rank, std::vector<Packet>> backlog;
};

struct PlayedNetwork::Connection {
  std::array<Socket*, 2> ends;
  Rank node = 0;
  /// Both are by the side that they lead to. An empty entry closes the connection.
  std::array<std::deque<std::optional<Packet>>, 2> under_way;
  std::array<TimePoint, 2> last_arrival;
  std::optional<TimePoint> stalled_since;
};

class PlayedNetwork::Handle final : public Transport {
 public:
  /// A hub has no `port` to connect to.
  Handle(PlayedNetwork& network, Process& process, std::uint16_t port, Rank node)
      : socket(process.sockets.emplace_back(std::make_shared<Socket>(process))),
        network_(network),
        port_(port),
        node_(node) {}
  ~Handle() override { network_.close(*socket); }

  void attach(Receiver* receiver) override { socket->receiver = receiver; }
  Future<> flush() override { return {}; }

  void post(Rank to, Packet packet) override {
    if (socket->is_closed) return;
    if (port_ != 0 && socket->connections.empty()) {
      socket->connections[0] = std::make_shared<Connection>(
          Connection{{network_.listeners_.at(port_).get(), socket.get()}, node_});
    }
    const auto found = socket->connections.find(to);
    if (found == socket->connections.end()) return socket->backlog[to].push_back(std::move(packet));
    if (found->second)
      network_.send(found->second, port_ ? hub_side : spoke_side, std::move(packet));
  }

  const std::shared_ptr<Socket> socket;

 private:
  PlayedNetwork& network_;
  std::uint16_t port_;
  Rank node_;
};

PlayedNetwork::DataPath::DataPath(EventQueue& events, const SimulationOptions& options, int ranks)
    : network{events, options} {
  for (Rank rank = 0; rank < ranks; ++rank) {
    network.fabrics.push_back(&fabrics.emplace_back(network, loops.emplace_back(events), rank));
  }
}

// Dropped promises call back, and their callbacks post, so the loops outlast all work.
PlayedNetwork::~PlayedNetwork() {
  for (auto& [generation, path] : data_paths_) {
    for (SimFabric& fabric : path.fabrics) fabric.drop_transfers();
    for (SimLoop& loop : path.loops) loop.drop_held_work();
  }
  for (Process& process : processes_) process.loop.drop_held_work();
  events.clear();
}

void PlayedNetwork::kill(Process& process) {
  process.is_dead = true;
  process.loop.freeze();
  for (const auto& socket : process.sockets) close(*socket);
}

PlayedNetwork::DataPath& PlayedNetwork::join_data_path(Rank generation, Rank rank, int ranks,
                                                       int host) {
  DataPath& path = data_paths_.try_emplace(generation, events, options_, ranks).first->second;
  for (const auto& [peer, its_host] : path.hosts) {
    if (is_cut(host, its_host)) path.network.cuts.insert(std::minmax(rank, peer));
  }
  path.hosts[rank] = host;
  return path;
}

std::unique_ptr<Transport> PlayedNetwork::listen(Process& process, std::uint16_t port) {
  auto hub = std::make_unique<Handle>(*this, process, 0, 0);
  listeners_[port] = hub->socket;
  return hub;
}

std::unique_ptr<Transport> PlayedNetwork::connect(Process& process, std::uint16_t port, Rank node) {
  return std::make_unique<Handle>(*this, process, port, node);
}

void PlayedNetwork::cut(int one, int other) {
  cuts_.insert(std::minmax(one, other));
  for (auto& [generation, path] : data_paths_) {
    for (const auto& [rank, host] : path.hosts) {
      for (const auto& [peer, its_host] : path.hosts) {
        if (host == one && its_host == other) path.network.cuts.insert(std::minmax(rank, peer));
      }
    }
  }
}

void PlayedNetwork::mend(int one, int other) {
  cuts_.erase(cuts_.find(std::minmax(one, other)));
  for (const auto& [connection, to] : std::exchange(stalled_, {})) arrive(connection, to);
}

void PlayedNetwork::lose_power(int host) {
  for (Process& process : processes_) {
    if (process.host == host) cut_off(process);
  }
  for (auto& [generation, path] : data_paths_) {
    for (const auto& [rank, its_host] : path.hosts) {
      for (Rank peer = 0; its_host == host && peer < std::ssize(path.loops); ++peer)
        path.network.cuts.insert(std::minmax(rank, peer));
    }
  }
}

void PlayedNetwork::cut_off(Process& process) {
  for (const auto& socket : process.sockets) socket->is_silent = true;
}

void PlayedNetwork::close(Socket& socket) {
  if (std::exchange(socket.is_closed, true)) return;
  for (const auto& [peer, connection] : std::exchange(socket.connections, {})) {
    if (connection) send(connection, peer == 0 ? hub_side : spoke_side, std::nullopt);
  }
}

void PlayedNetwork::send(const std::shared_ptr<Connection>& connection, int to,
                         std::optional<Packet> packet) {
  connection->under_way.at(to).push_back(std::move(packet));
  TimePoint& arrival = connection->last_arrival.at(to);
  arrival =
      std::max(arrival, events.now() + events.draw(options_.min_latency, options_.max_latency));
  events.add(arrival, [this, connection, to] { arrive(connection, to); });
}

void PlayedNetwork::arrive(const std::shared_ptr<Connection>& connection, int to) {
  const auto [hub, spoke] = connection->ends;
  if (hub->is_silent || spoke->is_silent || is_cut(hub->process.host, spoke->process.host)) {
    stalled_.emplace_back(connection, to);
    if (connection->stalled_since) return;
    connection->stalled_since = events.now();
    spoke->process.loop.post_at(events.now() + link_timeout_, [=, this, since = events.now()] {
      if (connection->stalled_since != since || spoke->is_closed) return;
      close(*spoke);
      if (spoke->receiver) spoke->receiver->lose(0, "no answer");
    });
    return;
  }
  connection->stalled_since.reset();
  std::optional<Packet> packet = std::move(connection->under_way.at(to).front());
  connection->under_way.at(to).pop_front();
  Socket& there = *connection->ends.at(to);
  if (there.is_closed) return packet ? send(connection, 1 - to, std::nullopt) : void();
  there.process.loop.post([this, connection, to, packet = std::move(packet)]() mutable {
    deliver(connection, to, std::move(packet));
  });
}

// A hub admits each node once.
void PlayedNetwork::deliver(const std::shared_ptr<Connection>& connection, int to,
                            std::optional<Packet> packet) {
  Socket& socket = *connection->ends.at(to);
  const Rank peer = to == hub_side ? connection->node : 0;
  if (!socket.is_closed && socket.connections.try_emplace(peer, connection).second) {
    for (Packet& each : std::exchange(socket.backlog[peer], {}))
      send(connection, spoke_side, std::move(each));
  }
  if (socket.is_closed || socket.connections.at(peer) != connection)
    return packet ? send(connection, 1 - to, std::nullopt) : void();
  if (!packet) socket.connections[peer].reset();
  if (!socket.receiver) return;
  packet ? socket.receiver->receive(peer, std::move(*packet))
         : socket.receiver->lose(peer, "it closed the connection");
}

}  // namespace stretto::detail
