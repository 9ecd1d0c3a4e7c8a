// The messages between ranks, agents and the fault injector, which runs beside the coordinator.
#pragma once

#include "stretto/actors/protocol.hpp"
#include "stretto/launch/faults.hpp"
#include "stretto/transports/links/faulty_links.hpp"

namespace stretto::detail::inline actors::control {

constexpr const char* injector_name = "injector";
constexpr const char* fault_relay_name = "fault relay";

/// Asks for the sender's faults that have not fired, by their place on the command line.
struct Arm {
  using Reply = std::map<std::uint32_t, Fault>;
};

/// The sender has reached this fault. It may go ahead if the reply is true, and the fault is on
/// record by then.
struct Fire {
  std::uint32_t fault = 0;
  std::int64_t step = 0;
  using Reply = bool;
};

/// Sent to the other processes of a host whose link is cut.
struct CutLink {};

/// Sent to each rank at the near end of the links that a fault impairs.
struct ImpairLinks {
  LinkFault fault;
};

/// Makes an agent die, and its ranks with it.
struct LoseHost {};

}  // namespace stretto::detail::inline actors::control
