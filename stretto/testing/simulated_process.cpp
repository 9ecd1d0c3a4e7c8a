#include "stretto/testing/simulated_process.hpp"

#include <csignal>

#include <fmt/format.h>

#include "stretto/actors/faults/relay.hpp"
#include "stretto/actors/heartbeat.hpp"
#include "stretto/transports/sim/subnet.hpp"

namespace stretto::detail::inline test_jobs {
using namespace control;

SimulatedControl::SimulatedControl(const SimulatedSetting& setting, Rank node)
    : link(setting.simulation.loop(node),
           std::make_unique<Subnet>(setting.simulation.fabric(node), 0, setting.control_nodes),
           2 * setting.heartbeat_timeout),
      system(setting.simulation.loop(node), &link, node, setting.control_nodes) {}

SimulatedProcess::SimulatedProcess(const SimulatedSetting& setting, Rank node)
    : setting_(setting),
      node_(node),
      data_node_(setting.control_nodes + node),
      control_(setting, node),
      membership_(control_.system, beat_interval(setting.heartbeat_timeout),
                  [this] { end({.status = 1}); }),
      trigger_(control_.system),
      users_(setting.simulation.loop(data_node_)),
      own_(setting.simulation.loop(node)) {
  control_.system.spawn<FaultRelay>(fault_relay_name, [this] { cut_link(); });
  own_.post([this] { live(); });
}

void SimulatedProcess::end(Exit exit) {
  for (const Rank node : {node_, data_node_}) setting_.simulation.kill(node);
  exit_.fulfil(exit);
}

Future<> SimulatedProcess::live() {
  std::exception_ptr cause;
  try {
    co_await unless_failed(membership_.aborted(), work());
  } catch (...) {
    cause = std::current_exception();
  }
  if (cause) co_await membership_.report(cause);
  end({.status = !cause ? 0 : is_a<UsageError>(cause) ? 2 : 1});
}

Future<> SimulatedProcess::work() {
  job_ = co_await membership_.join({});
  Simulation& simulation = setting_.simulation;
  data_link_ = std::make_unique<Subnet>(simulation.fabric(data_node_), data_node_ - rank(), size());
  const Future<> ended =
      actors_.emplace(simulation.loop(data_node_), data_link_.get(), rank(), size()).ended();
  co_await membership_.barrier({});  // A packet would be dropped by a rank that had no System yet.

  expect_progress();
  co_await unless_failed(ended, users_.submit([this] { return setting_.body(*this); }));
  stall_ = {};
  co_await unless_failed(ended, membership_.barrier({}));
  co_await shut_down(*actors_, job_.stall_timeout);
  co_await membership_.barrier({.last = true});
}

// Heartbeats never end, so without this a deadlock would run for ever.
void SimulatedProcess::expect_progress(Duration delay) {
  const TimePoint deadline = later(later(setting_.simulation.now(), delay), job_.stall_timeout);
  stall_ = own_.loop().call_at(deadline, [this] {
    actors_->fail(std::make_exception_ptr(TimeoutError(
        fmt::format("it has neither taken a step nor ended in {:g} s of simulated time",
                    to_seconds(job_.stall_timeout)))));
  });
}

Future<> SimulatedProcess::sleep(Duration delay) {
  expect_progress(delay);
  co_await users_.sleep(delay);
}

Future<> SimulatedProcess::step(std::int64_t number) {
  expect_progress();
  const Arm::Reply faults = co_await trigger_.armed();
  for (const auto& [index, fault] : faults) {
    if (!fault.is_due(FaultPoint::step, number)) continue;
    if (co_await trigger_.fire(index, number)) co_await inject(fault);
  }
}

Future<> SimulatedProcess::inject(Fault fault) {
  if (fault.kind == FaultKind::exception) throw injected_error(fault);
  if (fault.kind == FaultKind::slow) co_return co_await sleep(fault.delay);
  if (fault.kind == FaultKind::kill) end({.signal = SIGKILL});
  if (fault.kind == FaultKind::freeze) setting_.simulation.freeze(node_);
  if (fault.kind == FaultKind::cut_link) cut_link();
  setting_.simulation.freeze(data_node_);
  co_await users_.sleep({});
}

void SimulatedProcess::cut_link() {
  control_.link.cut();
  setting_.simulation.freeze(data_node_);
}

}  // namespace stretto::detail::inline test_jobs
