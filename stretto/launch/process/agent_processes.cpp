#include "stretto/launch/process/agent_processes.hpp"

#include <cerrno>
#include <thread>

#include <unistd.h>

#include "stretto/launch/process/children.hpp"

namespace stretto::detail::inline launch {
using namespace std::chrono_literals;
namespace {

// This is as much as a pipe holds.
constexpr std::size_t piece_bytes = std::size_t{64} << 10;
// A flood on standard error must not starve the loop, nor fill a mailbox.
constexpr Duration relay_pause = 10ms;
// After this long, ssh is assumed to be stuck on a host that does not answer.
constexpr Duration eviction_grace = 1s;
// This is longer than an agent takes to give up on a process that will not die.
constexpr Duration signal_grace = 6s;
// A scheduler may send these signals to every process. They must not kill ssh, which would take
// down ranks that are saving. An agent unblocks them again.
constexpr std::array stop_requests{SIGINT, SIGTERM, SIGUSR1};
// A host has two snapshots for each of its ranks at most.
constexpr std::size_t max_reports = std::size_t{2} * max_ranks;

bool is_interrupted() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGINT) == 1;
}

}  // namespace

std::vector<RescueReport> AgentProcesses::shut_down(bool has_succeeded, Duration patience) {
  for (AgentProcess& agent : processes_) {
    if (has_succeeded) write_all(agent.input.number(), "!");
    agent.input = {};
  }
  const auto is_leaving = [](const AgentProcess& each) {
    return each.process != 0 && !each.is_rescuing;
  };
  signal(SIGCONT);
  wait_while([](const AgentProcess& each) { return each.is_running() && !each.is_rescuing; },
             eviction_grace);
  signal(eviction_signal);
  wait_while(is_leaving, signal_grace);
  // Ctrl-C ends the wait for a rescue, but the rescue itself goes on.
  wait_while(
      [](const AgentProcess& each) {
        return each.is_running() && each.is_rescuing && !is_interrupted();
      },
      patience);
  signal(SIGKILL, is_interrupted());
  wait_while([](const AgentProcess& each) { return each.process != 0; }, eviction_grace);
  for (AgentProcess& agent : processes_) {
    agent.process = 0;
    agent.has_survivor = false;
  }
  return std::move(reports_);
}

// The signal ends ssh. Sent to no group, it is nothing to a detached agent on this host.
void AgentProcesses::abandon() {
  for (AgentProcess& agent : processes_) {
    if (agent.process != 0) kill(std::exchange(agent.process, 0), eviction_signal);
    agent.has_survivor = false;
  }
}

void AgentProcesses::start(int host, const Command& command, const AgentConfig& agent_config) {
  // An elastic job may try a host any number of times.
  processes_.remove_if(
      [](const AgentProcess& each) { return !each.is_running() && each.is_drained; });
  Pipe input = make_pipe();
  Pipe errors = make_pipe();
  write_agent_config(input.write_end.number(), agent_config);
  // Standard output is dropped: login scripts print there, and a terminal would echo the secret.
  const Descriptor null = open_null();
  const pid_t process =
      spawn(command, {{input.read_end.number(), null.number(), errors.write_end.number()},
                      eviction_signal,
                      stop_requests});
  AgentProcess& agent = processes_.emplace_back(loop_, host, process, std::move(input.write_end),
                                                std::move(errors.read_end));
  scope_.post([this, &agent] { watch_stderr(agent); });
}

void AgentProcesses::collect() {
  for (AgentProcess& agent : processes_) {
    const std::optional<Reaped> ended = agent.process != 0 ? reap(agent.process) : std::nullopt;
    if (!ended) continue;
    agent.process = 0;
    agent.has_survivor = ended->exit.signal != 0;
    forward_stderr(agent);  // Its last output must come before its exit is reported.
    observer_.on_exit(agent.host, ended->exit);
  }
}

Future<> AgentProcesses::watch_stderr(AgentProcess& agent) {
  while (true) {
    const ssize_t got = forward_stderr(agent);
    agent.is_drained = got == 0 || (got < 0 && errno != EAGAIN);
    if (agent.is_drained) co_return;
    co_await (got > 0 ? scope_.sleep(relay_pause) : agent.errors.readable());
  }
}

ssize_t AgentProcesses::read_stderr(AgentProcess& agent, std::string& rest) {
  std::string piece(piece_bytes, '\0');
  const ssize_t got = read(agent.errors.number(), piece.data(), piece.size());
  if (got == 0) agent.has_survivor = false;
  piece.resize(std::max<ssize_t>(got, 0));
  for (std::string_view left = piece; !left.empty();) {
    const std::string_view line = left.substr(0, std::min(left.find('\n'), left.size()) + 1);
    left.remove_prefix(line.size());
    const std::optional<RescueReport> report = RescueReport::parse(line);
    if (!report) {
      rest += line;
    } else if (report->kind == RescueReport::Kind::begun) {
      agent.is_rescuing = true;
    } else if (reports_.size() < max_reports) {
      reports_.push_back(*report);
    }
  }
  return got;
}

ssize_t AgentProcesses::forward_stderr(AgentProcess& agent) {
  std::string rest;
  const ssize_t got = read_stderr(agent, rest);
  if (!rest.empty()) observer_.on_stderr(agent.host, std::move(rest));
  return got;
}

// The signal goes to the whole process group, since the remote shell may be a script.
void AgentProcesses::signal(int number, bool spares_rescuers) {
  for (const AgentProcess& agent : processes_) {
    if (agent.process != 0 && !(spares_rescuers && agent.is_rescuing)) kill(-agent.process, number);
  }
}

void AgentProcesses::wait_while(const std::function<bool(const AgentProcess&)>& is_awaited,
                                Duration patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (AgentProcess& agent : processes_) {
    while (agent.is_running()) {
      if (agent.process != 0 && reap(agent.process)) agent.process = 0;
      std::string ignored;
      read_stderr(agent, ignored);
      if (!is_awaited(agent) || std::chrono::steady_clock::now() >= deadline) break;
      std::this_thread::sleep_for(1ms);
    }
  }
}

}  // namespace stretto::detail::inline launch
