#include "stretto/testing/simulated_process.hpp"

#include <csignal>

#include <ATen/CPUGeneratorImpl.h>

#include "stretto/actors/heartbeat.hpp"
#include "stretto/actors/rank/rank_process.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/tensors/torch_internals.hpp"
#include "stretto/transports/sim/subnet.hpp"

namespace stretto::detail::inline test_jobs {

std::unique_ptr<Transport> SimulatedSetting::control_link(Rank node) const {
  return std::make_unique<Subnet>(simulation.fabric(node), 0, control_nodes);
}

class SimulatedProcess::Surroundings final : public RankProcess {
 public:
  explicit Surroundings(SimulatedProcess& process)
      : process_(process), simulation_(process.setting_.simulation) {}

  Loop& control_loop() override { return simulation_.loop(process_.node_); }
  Loop& loop() override { return simulation_.loop(process_.data_node_); }

  std::unique_ptr<Transport> connect(const Credentials& credentials) override {
    return process_.setting_.control_link(credentials.node);
  }

  std::unique_ptr<Fabric> open_fabric(const control::JoinReply& job,
                                      Directory& /*directory*/) override {
    const Rank first = process_.data_node_ - job.own_process();
    return std::make_unique<Subnet>(simulation_.fabric(process_.data_node_), first,
                                    simulation_.size() - first);
  }

  // The rank's thread waits no more, and so ends the process before any loop could run again.
  void stop_loops() override {}
  void hold_loop(const Future<>& /*until*/) override { simulation_.freeze(process_.data_node_); }

  void raise(int signal) override {
    if (signal == SIGKILL) return process_.end({.signal = signal});
    for (const Rank node : {process_.node_, process_.data_node_}) simulation_.freeze(node);
  }

  void exit() override { process_.end({.status = 1}); }

 private:
  SimulatedProcess& process_;
  Simulation& simulation_;
};

SimulatedProcess::SimulatedProcess(const SimulatedSetting& setting, Rank node)
    : setting_(setting),
      node_(node),
      data_node_(setting.control_nodes + node),
      generator_(at::detail::createCPUGenerator()),
      threads_(setting.simulation.loop(node), [this] { swap_with_default_generator(generator_); }) {
  threads_.start([this] { live(); });
}

void SimulatedProcess::live() {
  const auto join = [this] {
    const Credentials credentials{
        {.nodes = setting_.control_nodes, .link_timeout = setting_.link_timeout()},
        node_,
        beat_interval(setting_.heartbeat_timeout)};
    return WorldAccess::of(
        std::make_shared<RankContext>(std::make_unique<Surroundings>(*this), credentials));
  };
  // The launcher's report has the cause, and a process that was killed says nothing.
  end({.status = run_in(join, setting_.body).status});
}

void SimulatedProcess::end(Exit exit) {
  if (exited().ready()) return;
  for (const Rank node : {node_, data_node_}) setting_.simulation.kill(node);
  setting_.simulation.post([this] { unwind(); });
  exit_.fulfil(exit);
}

}  // namespace stretto::detail::inline test_jobs
