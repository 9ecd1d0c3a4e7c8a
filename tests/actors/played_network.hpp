// Hosts, their processes and TCP between them, in virtual time. Unlike a Simulation, it has any
// number of hubs, and processes that come and go. What is sent over a link that is cut arrives once
// that is mended, unless the spoke has given up by then.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "stretto/transports/sim/sim_fabric.hpp"

namespace stretto::detail {

class PlayedNetwork {
  struct Socket;
  struct Connection;
  class Handle;

 public:
  struct Process {
    Process(EventQueue& events, int host) : loop(events), host(host) {}

    SimLoop loop;
    int host = 0;
    bool is_dead = false;
    std::vector<std::shared_ptr<Socket>> sockets;
  };

  /// The data path of one generation. A link that is cut stays so.
  struct DataPath {
    DataPath(EventQueue& events, const SimulationOptions& options, int ranks);

    SimNetwork network;
    std::deque<SimLoop> loops;
    std::deque<SimFabric> fabrics;
    /// Of the ranks that have started.
    std::map<Rank, int> hosts;
  };

  PlayedNetwork(std::uint64_t seed, SimulationOptions options, Duration link_timeout)
      : events(seed), options_(options), link_timeout_(link_timeout) {}
  ~PlayedNetwork();

  Process& spawn(int host) { return processes_.emplace_back(events, host); }
  /// Its peers hear of it, unless its host has no power.
  void kill(Process& process);
  /// `generation` tells it from the others.
  DataPath& join_data_path(Rank generation, Rank rank, int ranks, int host);

  std::uint16_t new_port() { return ++last_port_; }
  std::unique_ptr<Transport> listen(Process& process, std::uint16_t port);
  std::unique_ptr<Transport> connect(Process& process, std::uint16_t port, Rank node);

  void cut(int one, int other);
  void mend(int one, int other);
  bool is_cut(int one, int other) const { return cuts_.contains(std::minmax(one, other)); }
  /// Call it before the host's processes are killed. Its connections stay silent for ever.
  void lose_power(int host);
  /// For good, and only the connections that it has now.
  static void cut_off(Process& process);

  EventQueue events;

 private:
  void send(const std::shared_ptr<Connection>& connection, int to, std::optional<Packet> packet);
  void arrive(const std::shared_ptr<Connection>& connection, int to);
  void deliver(const std::shared_ptr<Connection>& connection, int to, std::optional<Packet> packet);
  void close(Socket& socket);

  SimulationOptions options_;
  Duration link_timeout_;
  std::deque<Process> processes_;
  std::map<Rank, DataPath> data_paths_;
  std::uint16_t last_port_ = 0;
  std::map<std::uint16_t, std::shared_ptr<Socket>> listeners_;
  std::multiset<std::pair<int, int>> cuts_;
  std::vector<std::pair<std::shared_ptr<Connection>, int>> stalled_;
};

}  // namespace stretto::detail
