// The ranks of one job inside one test: in the simulator, or as threads on real UCX.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "stretto/runtime/loop/asio_loop.hpp"
#include "stretto/transports/open.hpp"
#include "stretto/transports/sim/simulation.hpp"

namespace stretto::detail {

enum class Network { simulated, simulated_unbuffered, shared_memory, tcp };

/// Keeps what its fabric delivers.
struct Inbox : Transport::Receiver {
  void receive(Rank from, Packet packet) override;
  void lose(Rank peer, const std::string& reason) override;
  Future<> holds(std::size_t count);

  std::vector<std::pair<Rank, Packet>> packets;
  Promise<Rank> lost;
  Promise<> arrival;
};

struct Member {
  Member(Loop& loop, Rank rank, int size) : loop(loop), rank(rank), size(size), scope(loop) {}
  Group everyone(Lane lane = Lane::general) const;
  CallLog& call_log() const { return collectives->call_log(); }

  Loop& loop;
  Rank rank;
  int size;
  Inbox inbox;
  std::unique_ptr<Fabric> own_fabric;
  Fabric* fabric = nullptr;
  std::unique_ptr<System> system;
  std::unique_ptr<Device> device;
  Timeline timeline;
  std::unique_ptr<Collectives> collectives;
  Scope scope;
};

struct ClusterOptions {
  /// Packets then go to the inbox, and there are no actors or collectives.
  bool fabric_only = false;
  Duration stall_timeout = std::chrono::minutes(2);
  std::uint64_t seed = 1;
  std::function<std::unique_ptr<Device>(Rank)> make_device = [](Rank) {
    return make_host_device();
  };
  std::function<std::unique_ptr<Collectives>(const CollectivesParts&)> make_collectives =
      detail::make_collectives;
};

class Cluster {
 public:
  using Program = std::function<Future<>(Member&)>;

  Cluster(Network network, int size, const ClusterOptions& options = {});
  ~Cluster();

  /// Only a simulated cluster has one.
  Simulation& simulation() { return *simulation_; }

  Future<> start(Rank rank, Program program);
  /// The message of its error, or nothing.
  std::string wait(const Future<>& future);
  /// What `wait` gives for each rank.
  std::vector<std::string> attempt(const Program& program);
  /// Expects no rank to fail.
  void run(const Program& program);
  void run_on(Rank rank, const Program& program) { EXPECT_EQ(wait(start(rank, program)), ""); }
  void kill(Rank rank);

 private:
  class Addresses;

  std::unique_ptr<Simulation> simulation_;
  std::deque<AsioLoop> loops_;
  std::vector<std::unique_ptr<Addresses>> directories_;
  std::vector<std::unique_ptr<Member>> members_;
};

/// Bytes that differ with the seed and along the buffer.
Buffer pattern(std::size_t bytes, std::uint64_t seed);
bool same_bytes(const Buffer& one, const Buffer& other);

template <class T>
Buffer buffer_of(const std::vector<T>& values) {
  return Buffer::copy_of(std::as_bytes(std::span(values)));
}

template <class T>
std::vector<T> values_of(const Buffer& buffer) {
  const std::span<T> values = buffer.as<T>();
  return {values.begin(), values.end()};
}

// GoogleTest names each case of a suite with this.
void PrintTo(Network network, std::ostream* out);

inline auto every_network() {
  return testing::Values(Network::simulated, Network::simulated_unbuffered, Network::shared_memory,
                         Network::tcp);
}

}  // namespace stretto::detail
