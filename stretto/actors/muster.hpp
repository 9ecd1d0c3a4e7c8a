// Which agents have come, what they have found, and what to say of one that is missing.
#pragma once

#include <string>
#include <vector>

#include "stretto/actors/protocol.hpp"

namespace stretto::detail {

class Muster {
 public:
  explicit Muster(const std::vector<Host>& hosts);

  void enlist(int host, control::HostFacts facts);
  bool has(int host) const { return members_[host].enlisted; }
  bool is_complete() const { return enlisted_ == std::ssize(members_); }
  /// By host. Blank for those that have not come.
  const std::vector<control::HostFacts>& facts() const { return facts_; }

  /// Keeps the end of what ssh, or whatever starts that agent, writes to its standard error.
  void hear(int host, const std::string& bytes);
  /// What has befallen the first host that is missing, naming any others.
  std::string lateness(Duration timeout) const;
  /// One line. `what` completes "the agent on node1 ...", and what was heard follows it.
  std::string report(int host, const std::string& what) const;

 private:
  struct Member {
    std::string name;
    bool enlisted = false;
    std::string said;
  };

  std::vector<Member> members_;
  std::vector<control::HostFacts> facts_;
  int enlisted_ = 0;
};

}  // namespace stretto::detail
