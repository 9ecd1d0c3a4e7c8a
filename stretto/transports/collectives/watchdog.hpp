// Gives every wait on other ranks an end. It fails the System once some wait has lasted for the
// stall timeout, and no other has ended in that time; or has lasted for a timeout of its own.
#pragma once

#include <functional>
#include <list>
#include <string>

#include "stretto/transports/open.hpp"

namespace stretto::detail::inline transports {

class Watchdog {
  struct Wait {
    TimePoint since;
    std::function<std::string()> describe;
    std::optional<Duration> timeout;
  };

 public:
  /// Marks a wait on other ranks for as long as it lives.
  class Watch {
   public:
    /// `describe` completes "rank 1 waited 10 s ...".
    Watch(Watchdog& watchdog, std::function<std::string()> describe,
          std::optional<Duration> timeout = {});
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

   private:
    Watchdog& watchdog_;
    std::list<Wait>::iterator place_;
  };

  explicit Watchdog(CollectivesParts parts) : parts_(std::move(parts)) {}

 private:
  TimePoint deadline_of(const Wait& wait) const;
  void check();

  CollectivesParts parts_;
  /// The oldest first.
  std::list<Wait> waits_;
  TimePoint last_end_;
  /// One timer serves all waits, and outlasts them, so that a call costs no system call.
  Timer timer_;
  TimePoint next_check_ = TimePoint::max();
};

}  // namespace stretto::detail::inline transports
