// Hands a rank's flight record to the coordinator. It lives on the control thread, so it answers
// whatever the rank's other threads are stuck in.
#pragma once

#include <functional>

#include "stretto/runtime/actor.hpp"
#include "stretto/transports/flight_recorder.hpp"

namespace stretto::detail::inline actors {

class FlightRecordServer : public Actor {
 public:
  static constexpr const char* name = "flight records";

  /// The rank sends this to its own server, once its collectives exist.
  struct Observe {
    static constexpr bool local_only = true;
    std::function<FlightRecord()> read;
  };
  struct GetFlightRecord {
    using Reply = FlightRecord;
  };
  using Accepts = Messages<Observe, GetFlightRecord>;

  void handle(Observe observe) { read_ = std::move(observe.read); }
  FlightRecord handle(GetFlightRecord /*request*/) { return read_ ? read_() : FlightRecord{}; }

 private:
  std::function<FlightRecord()> read_;
};

}  // namespace stretto::detail::inline actors
