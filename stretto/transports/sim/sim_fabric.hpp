// The simulator's network. Packets keep their order on a link; transfers overtake each other
// freely. A link takes memory only once it is used.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "stretto/transports/sim/sim_loop.hpp"
#include "stretto/transports/sim/simulation.hpp"

namespace stretto::detail::inline transports {

class SimFabric;

struct SimNetwork {
  EventQueue& event_queue;
  SimulationOptions options;
  std::vector<SimFabric*> fabrics;
  /// The lower rank comes first.
  std::set<std::pair<Rank, Rank>> cuts;
  std::function<void(Rank from, Rank to, std::size_t bytes)> watcher;
};

class SimFabric final : public Fabric {
 public:
  SimFabric(SimNetwork& network, SimLoop& loop, Rank rank)
      : network_(network), loop_(loop), rank_(rank) {}

  /// As with a process that is still starting, packets wait for the first receiver.
  void attach(Receiver* receiver) override;
  void post(Rank to, Packet packet) override;
  Future<> flush() override { return {}; }
  Future<> send(Rank to, Tag tag, Buffer buffer) override;
  Future<> receive(Rank from, Tag tag, Buffer buffer) override;

  /// Every peer loses this rank, after all that it has sent.
  void die();
  void drop_transfers();

 private:
  using Key = std::pair<Rank, Tag>;
  struct Pending {
    Buffer buffer;
    Promise<> done;
  };
  /// A send that has reached its receiver. Unless buffered, its bytes are still the sender's.
  struct Offer {
    Buffer buffer;
    bool buffered = false;
  };

  SimFabric& peer(Rank rank) const;
  TimePoint arrival(std::size_t bytes) const;
  /// Runs `work` on the peer's loop at that time, unless the link is cut or this rank lost by then.
  void carry(Rank to, TimePoint when, std::function<void(SimFabric&)> work);
  Future<> enter(std::map<Key, Pending>& table, const Key& key, Buffer buffer);
  void deliver(Rank from, Packet packet);
  void match(const Key& key);
  void lose(Rank rank);

  SimNetwork& network_;
  SimLoop& loop_;
  Rank rank_;
  Receiver* receiver_ = nullptr;
  std::optional<std::vector<std::pair<Rank, Packet>>> unclaimed_{std::in_place};
  bool dead_ = false;
  TimePoint last_arrival_;
  std::map<Rank, TimePoint> last_packet_;
  std::set<Rank> lost_;
  std::map<Key, Pending> sends_;
  std::map<Key, Pending> receives_;
  std::map<Key, Offer> offers_;
};

}  // namespace stretto::detail::inline transports
