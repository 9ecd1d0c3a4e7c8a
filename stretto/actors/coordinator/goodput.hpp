// Where a job's wall time has gone, from the steps that rank 0's checkpointer reports. Goodput is
// the share of the steps that still count. It is a plain value, which is told the time.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline actors {

struct Goodput {
  /// The steps after this one, if any had been taken, are lost.
  void restored(std::int64_t to, Duration now);
  void stepped(std::int64_t to, Duration held_up, Duration now);
  /// The ranks are gone, and will be started again.
  void interrupted(bool is_planned, Duration now);
  /// One line. Empty until a checkpointer has reported.
  std::string describe(Duration now) const;

  std::int64_t step = 0;
  bool has_begun = false;
  bool is_stepping = false;
  /// The time up to which the parts below account.
  Duration mark{};
  Duration useful{};
  Duration starting{};
  Duration saving{};
  /// Steps that were taken again, and the time until a failure was noticed.
  Duration lost{};
  Duration restarting{};
  /// `useful` as it was after some of the steps.
  std::map<std::int64_t, Duration> history;
};

}  // namespace stretto::detail::inline actors
