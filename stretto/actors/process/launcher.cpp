#include "stretto/actors/process/launcher.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include "stretto/actors/coordinator.hpp"
#include "stretto/actors/process/children.hpp"
#include "stretto/actors/process/signals.hpp"
#include "stretto/actors/process/stdio_console.hpp"
#include "stretto/actors/process/ticket.hpp"
#include "stretto/runtime/system.hpp"

namespace stretto::detail {
using namespace control;
namespace {

// The agent of this host. It does not outlive this object, nor this process.
class LocalAgent {
 public:
  LocalAgent(const Command& command, const Ticket& ticket) {
    const Descriptor input = store_ticket(ticket);
    const Descriptor null = open_null();
    process_ = spawn(command, {{input.number(), null.number(), STDERR_FILENO}, dismissal_signal});
  }
  LocalAgent(const LocalAgent&) = delete;
  LocalAgent& operator=(const LocalAgent&) = delete;

  ~LocalAgent() {
    if (!process_) return;
    kill(*process_, dismissal_signal);
    kill(*process_, SIGCONT);
    waitpid(*process_, nullptr, 0);
  }

  /// Says once how it has ended.
  std::optional<Exit> collect() {
    const std::optional<Reaped> ended = process_ ? reap(*process_) : std::nullopt;
    if (!ended) return std::nullopt;
    process_.reset();
    return ended->exit;
  }

 private:
  std::optional<pid_t> process_;
};

// For programs that bring their own rendezvous, as torch.distributed does. Stretto needs none.
void offer_rendezvous(Command& command) {
  const Descriptor probe = listen_on({loopback_address});
  command.variables.try_emplace("MASTER_ADDR", loopback_address);
  command.variables.try_emplace("MASTER_PORT", std::to_string(port_of(probe.number())));
}

// Otherwise a socket would take the number of a closed stream, and get what is printed.
void fill_closed_streams() {
  for (Descriptor null = open_null(); null.number() <= STDERR_FILENO; null = open_null()) {
    null.release();
  }
}

}  // namespace

int run_job(Job job, const Command& agent_command) {
  fill_closed_streams();
  const Roster roster(job.hosts);
  invariant(roster.hosts() == 1, "a launched job has one host");
  std::vector<int> signals = stop_signals();
  signals.push_back(SIGCHLD);
  block_signals(signals);

  AsioLoop loop;
  StdioConsole console(job.log_folder, roster.size());
  Descriptor listener = listen_on({loopback_address});
  const Star star{{loopback_address, port_of(listener.number())}, make_secret(), roster.nodes()};
  const auto hub = make_hub(loop, star, std::move(listener));
  offer_rendezvous(job.command);
  LocalAgent agent(agent_command,
                   {star, Roster::node_of_agent(0), beat_interval(job.heartbeat_timeout)});

  System system(loop, hub.get(), coordinator_node, star.nodes);
  const Promise<JobResult> done;
  const auto coordinator =
      system.spawn<Coordinator>(coordinator_name, std::move(job), std::ref(console), done);
  const SignalWatch watch(loop, signals, [&](int number) {
    if (number != SIGCHLD) {
      coordinator.send(Interrupt{number});
    } else if (const std::optional<Exit> exit = agent.collect()) {
      coordinator.send(AgentExited{0, *exit});
    }
  });
  system.ended().on_ready([done, ended = system.ended()] {
    if (ended.error()) done.fail(ended.error());
  });
  done.future().on_ready([&loop] { loop.stop(); });
  loop.run();
  return done.future().get().status;
}

}  // namespace stretto::detail
