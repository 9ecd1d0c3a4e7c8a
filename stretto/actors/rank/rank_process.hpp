// What a rank needs of the process that it runs in: two loops, two networks, and ways to end. A
// real process has threads, TCP and UCX for that, and the simulator plays them all.
#pragma once

#include <memory>

#include "stretto/actors/protocol.hpp"
#include "stretto/launch/rendezvous/credentials.hpp"
#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/transport.hpp"
#include "stretto/transports/directory.hpp"

namespace stretto::detail::inline actors {

class RankProcess {
 public:
  virtual ~RankProcess() = default;

  /// It carries heartbeats and the news of failures, and runs no long work.
  virtual Loop& control_loop() = 0;
  /// It runs the actors and the collectives.
  virtual Loop& loop() = 0;
  /// These two are called once each, before their loops start.
  virtual std::unique_ptr<Transport> connect(const Credentials& credentials) = 0;
  /// Its peers are processes, numbered as JoinReply::processes has it.
  virtual std::unique_ptr<Fabric> open_fabric(const control::JoinReply& job,
                                              Directory& directory) = 0;

  virtual void start_control_loop() {}
  virtual void start_loop() {}
  /// Afterwards, what belongs to the loops may be destroyed.
  virtual void stop_loops() = 0;
  /// See AsioLoop::allow_inline_progress.
  virtual void allow_inline_progress(bool /*allows*/) {}

  /// Stops the loop, and so every kind of data path, until the future is ready.
  virtual void hold_loop(const Future<>& until) = 0;
  /// Takes SIGKILL or SIGSTOP.
  virtual void raise(int signal) = 0;
  /// Ends the process at once, with status 1.
  virtual void exit() = 0;
};

std::unique_ptr<RankProcess> this_process();

}  // namespace stretto::detail::inline actors
