#include "stretto/actors/faults/executor.hpp"

#include <csignal>
#include <set>
#include <vector>

namespace stretto::detail::inline actors {

using namespace control;

class FaultExecutor::Worker final : public Actor {
 public:
  struct Inject {
    static constexpr bool local_only = true;
    Arm::Reply due;
    std::int64_t step = 0;
    Promise<FaultEffects> outcome;
  };
  using Accepts = Messages<Inject, CutLink, ImpairLinks>;

  explicit Worker(FaultLevers levers) : levers_(std::move(levers)) {}

  void handle(CutLink /*order*/) { levers_.cut(); }
  void handle(const ImpairLinks& order) { levers_.impair(order.fault); }
  // What a fault throws is the rank's, and no failure of this actor.
  void handle(Inject order) {
    order.outcome.fulfil_with([&] { return inject(std::move(order.due), order.step); });
  }

 private:
  Future<FaultEffects> inject(Arm::Reply due, std::int64_t step) {
    const auto injector = find<Messages<Fire>>(coordinator_node, injector_name);
    FaultEffects effects;
    for (const auto& [index, fault] : due) {
      if (spent_.contains(index)) continue;
      if (fault.steps == 1) spent_.insert(index);
      if (!co_await injector.request(Fire{index, step}, while_job_lasts)) continue;
      effects.nan_gradient |= fault.kind == FaultKind::nan;
      effects.disk_full |= fault.kind == FaultKind::fill_disk;
      effects.flipped_bit |= fault.kind == FaultKind::flip;
      co_await strike(fault);
    }
    co_return effects;
  }

  Future<> strike(const Fault& fault) {
    switch (fault.kind) {
      case FaultKind::kill:
        levers_.raise(SIGKILL);
        return sleep({});
      case FaultKind::freeze:
        levers_.raise(SIGSTOP);
        return sleep({});
      case FaultKind::exception:
        throw Error("injected by --fault " + fault.spec);
      case FaultKind::slow:
        return sleep(fault.delay);
      case FaultKind::lose_host:
        // The agent's death ends this process, which must not get further meanwhile.
        return levers_.aborted;
      case FaultKind::cut_link:
        levers_.cut();
        return {};
      default:
        return {};
    }
  }

  FaultLevers levers_;
  std::set<std::uint32_t> spent_;
};

FaultExecutor::FaultExecutor(System& control, Arm::Reply armed, FaultLevers levers)
    : armed_(std::move(armed)),
      worker_(control.spawn<Worker>(fault_relay_name, std::move(levers))) {}

Future<FaultEffects> FaultExecutor::reach(FaultPoint point, std::int64_t step,
                                          const std::string& actor) {
  Worker::Inject order{.step = step};
  for (const auto& [index, fault] : armed_) {
    if (fault.is_due(point, step) && fault.actor == actor) order.due.emplace(index, fault);
  }
  const Future<FaultEffects> outcome = order.outcome.future();
  order.due.empty() ? order.outcome.fulfil() : void(worker_.send(std::move(order)));
  return outcome;
}

Interceptor FaultExecutor::interceptor() {
  std::map<std::string, std::int64_t> counts;
  std::map<std::string, std::int64_t> lasts;
  for (const auto& [index, fault] : armed_) {
    if (fault.point != FaultPoint::message) continue;
    lasts[fault.actor] = std::max(lasts[fault.actor], fault.step);
  }
  if (lasts.empty()) return {};
  return [this, counts, lasts](const std::string& actor) mutable {
    const auto last = lasts.find(actor);
    if (last == lasts.end() || ++counts[actor] > last->second) return Future<>();
    return reach(FaultPoint::message, counts[actor], actor).done();
  };
}

}  // namespace stretto::detail::inline actors
