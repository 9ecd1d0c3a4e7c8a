// The agent of each host that a job may use: whether it has been started, has registered or is
// lost, and what it has found on its host.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "stretto/actors/protocol.hpp"

namespace stretto::detail::inline actors {

class AgentTable {
 public:
  AgentTable() = default;
  explicit AgentTable(const std::vector<Host>& hosts);

  int size() const { return static_cast<int>(agents_.size()); }
  void add(const std::string& name);
  /// False if that agent has been started before.
  bool mark_starting(int host);
  void register_agent(int host, HostFacts facts);
  void lose(int host) { agents_.at(host).state = State::lost; }
  bool is_registered(int host) const { return agents_[host].state == State::registered; }
  bool is_starting(int host) const { return agents_[host].state == State::starting; }
  bool are_registered(const std::vector<int>& hosts) const;
  bool is_lost(int host) const { return agents_[host].state == State::lost; }
  /// By host. Blank for those whose agent has not registered.
  const std::vector<HostFacts>& facts() const { return facts_; }

  /// Keeps the end of what ssh, or whatever starts that agent, writes to its standard error.
  void note_stderr(int host, const std::string& bytes);
  /// Completes "the agent on node1 ..." for one that has not registered in time. It names the
  /// others that are late too.
  std::string describe_late_start(int host, Duration timeout) const;
  /// One line. `what` completes "the agent on node1 ...", and its standard error follows.
  std::string report(int host, const std::string& what) const;

  auto wire_fields() {
    auto& [agents, facts] = *this;
    return std::tie(agents, facts);
  }

 private:
  enum class State { spare, starting, registered, lost };
  struct Entry {
    std::string name;
    State state = State::spare;
    std::string stderr_tail;
  };

  std::vector<Entry> agents_;
  std::vector<HostFacts> facts_;
};

}  // namespace stretto::detail::inline actors
