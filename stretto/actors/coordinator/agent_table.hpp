// Which agents have been called and have come, what they have found, and what to say of one that is
// missing.
#pragma once

#include <string>
#include <vector>

#include "stretto/actors/protocol.hpp"

namespace stretto::detail::inline actors {

class AgentTable {
 public:
  explicit AgentTable(const std::vector<Host>& hosts);

  int size() const { return static_cast<int>(members_.size()); }
  /// False if it has been called before.
  bool call(int host);
  void register_agent(int host, HostFacts facts);
  void lose(int host) { members_.at(host).state = State::lost; }
  bool has(int host) const { return members_[host].state == State::registered; }
  bool has_all(const std::vector<int>& hosts) const;
  bool is_lost(int host) const { return members_[host].state == State::lost; }
  /// By host. Blank for those that have not come.
  const std::vector<HostFacts>& facts() const { return facts_; }

  /// Keeps the end of what ssh, or whatever starts that agent, writes to its standard error.
  void hear(int host, const std::string& bytes);
  /// What has befallen a host that is missing, naming any others.
  std::string lateness(int host, Duration timeout) const;
  /// One line. `what` completes "the agent on node1 ...", and what was heard follows it.
  std::string report(int host, const std::string& what) const;

 private:
  enum class State { spare, called, registered, lost };
  struct Member {
    std::string name;
    State state = State::spare;
    std::string said;
  };

  std::vector<Member> members_;
  std::vector<HostFacts> facts_;
};

}  // namespace stretto::detail::inline actors
