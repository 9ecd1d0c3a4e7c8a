// Many ranks on one thread, in virtual time. Each has a Loop and a Fabric, so the code that runs on
// UCX runs here unchanged. All timing comes from the seed: the same seed gives the same history.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/transport.hpp"

namespace stretto::detail::inline transports {

struct SimulationOptions {
  /// Each packet and transfer takes a random time in this range, plus that of its bytes.
  Duration min_latency = std::chrono::microseconds(1);
  Duration max_latency = std::chrono::microseconds(200);
  double bytes_per_second = 10e9;
  /// If set, a small send finishes before its receive is posted. If not, no send does.
  bool buffer_sends = true;
};

/// Declare it before whatever uses its loops and fabrics. Between runs, the calling thread counts
/// as every loop's own.
class Simulation {
 public:
  Simulation(std::uint64_t seed, int ranks, SimulationOptions options = {});
  ~Simulation();
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  int size() const;
  TimePoint now() const;
  Loop& loop(Rank rank);
  Fabric& fabric(Rank rank);

  /// Returns the future's value or throws its error. Throws Error if no event is left before then.
  template <class T>
  T run_until(const Future<T>& future) {
    run_while([&] { return !future.ready(); });
    return future.get();
  }
  void run_while(const std::function<bool()>& waiting);
  void run_for(Duration duration);
  /// Runs `work` next, on no rank's loop.
  void post(std::function<void()> work);

  /// Is told of each transfer of a Fabric from now on, as it is sent.
  void watch_transfers(std::function<void(Rank from, Rank to, std::size_t bytes)> watcher);

  /// The rank runs nothing more. Its peers get what it had sent, and then lose it.
  void kill(Rank rank);
  /// The rank runs nothing until thawed, and no peer is told.
  void freeze(Rank rank);
  void thaw(Rank rank);
  /// Nothing more passes between the two, and neither is told.
  void cut(Rank one, Rank other);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto::detail::inline transports
