#include "stretto/actors/rank/rank_process.hpp"

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include <unistd.h>

#include "stretto/transports/ucx/ucx_fabric.hpp"

namespace stretto::detail::inline actors {
namespace {

class RealProcess final : public RankProcess {
 public:
  Loop& control_loop() override { return control_loop_; }
  Loop& loop() override { return loop_; }

  std::unique_ptr<Transport> connect(const Credentials& credentials) override {
    return make_spoke(control_loop_, credentials.star, credentials.node);
  }

  std::unique_ptr<Fabric> open_fabric(const control::JoinReply& job,
                                      Directory& directory) override {
    const bool has_independent = !job.independent.empty();
    return make_ucx_fabric(loop_, directory,
                           {job.own_process(), has_independent ? max_nodes : job.position.size,
                            job.single_host, job.interface, has_independent,
                            std::ranges::count(job.independent, job.position.rank) > 0});
  }

  void start_control_loop() override { control_loop_.start("stretto-control"); }
  void start_loop() override { loop_.start("stretto-loop"); }

  void stop_loops() override {
    loop_.stop();
    control_loop_.stop();
  }

  void allow_inline_progress(bool allows) override { loop_.allow_inline_progress(allows); }

  void hold_loop(const Future<>& until) override {
    loop_.post([until] { until.wait_for(Duration::max()); });
  }

  // A stop that is sent to the process waits for some thread to take it, while this one runs on.
  void raise(int signal) override {
    static_cast<void>(signal == SIGSTOP ? std::raise(signal) : kill(getpid(), signal));
  }
  void exit() override { std::_Exit(1); }

 private:
  AsioLoop control_loop_;
  AsioLoop loop_;
};

}  // namespace

std::unique_ptr<RankProcess> this_process() { return std::make_unique<RealProcess>(); }

}  // namespace stretto::detail::inline actors
