// Reads an elastic job's hostfile again and again, and tells the coordinator of each change. An
// editor may be halfway through writing it, so a change counts only once it has lasted for a
// second. Saving it unchanged counts too, since that has the job try its lost hosts at once.
#pragma once

#include <string>
#include <vector>

#include "apps/launcher/host_flags.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline apps {

class HostfileWatcher : public Actor {
 public:
  /// `first` are the hosts that the job was launched with.
  HostfileWatcher(HostFlags flags, std::vector<Host> first)
      : flags_(std::move(flags)), first_(std::move(first)) {}

 private:
  void on_start() override { supervise(watch()); }
  Future<> watch();

  HostFlags flags_;
  std::vector<Host> first_;
};

}  // namespace stretto::detail::inline apps
