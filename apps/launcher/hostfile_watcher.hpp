// Reads an elastic job's hostfile again and again, and tells the coordinator of each change. An
// editor may be halfway through writing it, so a change counts only once it has lasted for a
// second.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "stretto/launch/job.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline apps {

/// Throws UsageError. It runs on another thread, since a file server may stall.
using ReadHosts = std::function<std::vector<Host>()>;

class HostfileWatcher : public Actor {
 public:
  HostfileWatcher(ReadHosts read, std::vector<Host> first)
      : read_(std::move(read)), first_(std::move(first)) {}

 private:
  void on_start() override { supervise(watch()); }
  Future<> watch();

  ReadHosts read_;
  std::vector<Host> first_;
};

}  // namespace stretto::detail::inline apps
