// The real processes of this host. It reaps every child of this process, so a process may have only
// one LocalMachine.
#pragma once

#include <map>
#include <set>

#include <sys/types.h>

#include "stretto/actors/agent/machine.hpp"
#include "stretto/actors/agent/warm_starts.hpp"
#include "stretto/actors/snapshots/shared_regions.hpp"
#include "stretto/launch/process/signals.hpp"
#include "stretto/launch/rendezvous/credentials.hpp"

namespace stretto::detail::inline actors {

class LocalMachine final : public Machine {
 public:
  /// Each rank gets the agent's credentials, with its own node number in them.
  LocalMachine(AsioLoop& loop, Credentials credentials, RegionFiles& regions,
               std::uint16_t standby_port = 0);
  ~LocalMachine() override;

  HostFacts facts() const override;
  void keep_snapshots(int ranks) override;
  Future<Exit> start(Rank rank, Rank node, const Command& command) override;
  Future<std::string> read(Rank rank, Channel channel) override;
  bool is_suspended(Rank rank) const override;
  void signal(int number) override;
  void kill(Rank rank) override;
  void sweep() override;
  bool is_empty() const override;

 private:
  struct Running {
    Rank rank = 0;
    Promise<Exit> exit;
    Descriptor credentials;
  };

  void collect();

  AsioLoop& loop_;
  Credentials credentials_;
  RegionFiles& regions_;
  std::uint16_t standby_port_;
  WarmStarts starts_{loop_};
  std::map<pid_t, Running> running_;
  std::map<std::pair<Rank, Channel>, Watched> pipes_;
  /// The process group of each rank's last process, until that has been killed.
  std::map<Rank, pid_t> groups_;
  SignalWatch child_ended_;
};

}  // namespace stretto::detail::inline actors
