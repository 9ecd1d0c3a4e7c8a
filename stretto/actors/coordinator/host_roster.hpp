// The hosts that an elastic job is offered, and when to try one again that has failed. Each try has
// an agent of its own. It is a plain value, which is told the time.
#pragma once

#include <optional>
#include <vector>

#include "stretto/actors/coordinator/host_pool.hpp"

namespace stretto::detail::inline actors {

struct HostRoster {
  struct Entry {
    Host host;
    /// Nothing while it pauses.
    std::optional<int> agent;
    /// It may be given ranks.
    bool is_usable = false;
    bool is_offered = true;
    /// Those that its time of service has not made up for.
    int failures = 0;
    /// When it became usable, or when its pause ends.
    Duration time{};
  };

  /// Empty unless the job is elastic.
  static HostRoster of(const Job& job);

  /// Null if that agent is lost.
  Entry* find(int agent);
  /// Those of them that pause are due at once.
  void offer(const std::vector<Host>& hosts);
  void lose(int agent, Duration now);
  /// Whether a new host is on its first try, so that a resize had better wait for it.
  bool is_growing() const;
  /// Gives the pool the usable hosts. One that is offered no more stays until the job can do
  /// without.
  void fill(HostPool& pool) const;

  std::vector<Entry> entries;
};

/// It doubles with each earlier failure, up to 10 minutes.
Duration pause_after(Duration first, int failures);

/// Whether a snapshot that was taken on these agents is whole on the next ones.
bool outlasts(const std::vector<int>& agents, const std::vector<int>& next);

}  // namespace stretto::detail::inline actors
