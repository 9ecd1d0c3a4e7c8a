// The inside of a System: the cells and outboxes of one rank, by name, and how they all end. Unless
// noted, use it on the loop only. It asserts that.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "stretto/runtime/mailbox/actor_cell.hpp"
#include "stretto/runtime/mailbox/outbox.hpp"
#include "stretto/runtime/mailbox/router.hpp"
#include "stretto/runtime/system.hpp"

namespace stretto::detail::inline runtime {

class Registry {
 public:
  Registry(Loop& loop, Transport* transport, Rank rank, int size, SystemOptions options);
  ~Registry();

  // Any thread.
  Rank rank() const { return rank_; }
  Loop& loop() const { return scope_.loop(); }
  const SystemOptions& options() const { return options_; }
  Scope& scope() { return scope_; }
  Future<> ended() const { return ended_.future(); }
  std::shared_ptr<Outbox> outbox(const Address& to);
  /// Takes a name for an actor that is about to start.
  void reserve(const std::string& name);
  void fail(std::exception_ptr cause);

  void start(const std::string& name, ActorInstance instance, ActorCell* supervisor);
  Future<> stop(const std::string& name);
  /// Frees the name of a cell whose actor has gone.
  void release_name(const ActorCell& cell);

  void dispatch(Outbox& outbox, Envelope&& envelope, TimePoint deadline);
  /// Made on first use. It lasts as long as the registry.
  ActorCell& cell(const std::string& name);
  void pause_current_actor(const Future<>& wait);
  void report_lost(Rank peer, const std::string& reason);

  void shut_down(Duration timeout);
  bool is_draining() const { return is_draining_; }
  /// Ends every actor and wait now. Null is an orderly end. No actor's code may be on the stack.
  void end(const std::exception_ptr& failure);

  /// Empty, unless faults are aimed at actors.
  Interceptor interceptor;

 private:
  std::vector<std::shared_ptr<Outbox>> outboxes();
  Future<> drain();

  const Rank rank_;
  const int size_;
  const SystemOptions options_;
  Promise<> ended_;

  // Guards the three members below it, which other threads use too.
  std::mutex mutex_;
  std::map<Address, std::shared_ptr<Outbox>> outboxes_;
  std::set<std::string> names_;
  std::exception_ptr end_cause_;

  std::map<std::string, ActorCell> cells_;
  // Those that this registry supervises, oldest first.
  std::vector<ActorCell*> top_cells_;
  Timer shutdown_deadline_;
  bool is_draining_ = false;
  Router router_;
  Scope scope_;
};

}  // namespace stretto::detail::inline runtime
