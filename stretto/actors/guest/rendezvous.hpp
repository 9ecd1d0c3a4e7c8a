// How guests come by the ticket that an agent would have given them. Rank 0 opens a port and starts
// the coordinator; the others look for it until the stall timeout.
//
// On one host, or without MASTER_ADDR, they learn of it from a Notice, and both port and secret are
// random. Otherwise the hosts may share no file, so both follow from the job's name. MASTER_PORT
// itself is never used: torchrun's agent may hold it, and so may the program's own process group.
#pragma once

#include <optional>

#include "stretto/actors/guest/chair.hpp"
#include "stretto/actors/guest/notice.hpp"
#include "stretto/actors/process/ticket.hpp"
#include "stretto/actors/protocol.hpp"

namespace stretto::detail {

class Rendezvous {
 public:
  /// Blocks until the coordinator has answered. On rank 0 it runs for as long as this lives.
  explicit Rendezvous(Guest guest);

  const Ticket& ticket() const { return ticket_; }
  /// Call it once every rank has joined. Adds what only this rank knows.
  control::Welcome conclude(control::Welcome welcome);

 private:
  void preside();
  void search();

  Guest guest_;
  Ticket ticket_;
  std::optional<Chair> chair_;
  std::optional<Notice> notice_;
};

}  // namespace stretto::detail
