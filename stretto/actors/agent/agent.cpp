#include "stretto/actors/agent/agent.hpp"

#include <csignal>

#include "stretto/actors/heartbeat.hpp"

namespace stretto::detail::inline actors {
using namespace control;
using namespace std::chrono_literals;
namespace {

// How long a rank's child, such as tee, may go on passing on its last output.
constexpr Duration linger = 100ms;
constexpr Duration kill_timeout = 10s;
// A killed process may take long to give back a GPU's memory. One that is stuck there never dies.
constexpr Duration exit_timeout = 120s;
constexpr Duration exit_poll = 100ms;

}  // namespace

void Agent::on_start() {
  coordinator_ = find<ToCoordinator>(coordinator_node, coordinator_name);
  coordinator_.send(RegisterAgent{machine_.facts()});
  spawn<Heartbeat>("heartbeat", beat_interval_);
}

void Agent::handle(Start start) {
  signals_sent_.clear();
  rank_waits_.clear();
  stopping_ = cleaning_up_ = false;
  deadline_ = {};
  start_ = std::move(start);
  supervise(start_ranks());
}

Future<> Agent::start_ranks() {
  ++running_;  // The first rank may end before the last has started.
  try {
    if (start_.keeps_snapshots) machine_.keep_snapshots(static_cast<int>(start_.ranks.size()));
    for (const RankAssignment& assigned : start_.ranks) {
      if (stopping_) break;
      start_rank(assigned);
      co_await sleep({});  // Heartbeats go on while many ranks start.
    }
  } catch (const Error& error) {
    report_not_started(error);
  }
  if (--running_ == 0) supervise(clean_up());
}

void Agent::start_rank(const RankAssignment& assigned) {
  const Rank rank = assigned.rank;
  Command command = start_.command;
  command.variables.insert(assigned.variables.begin(), assigned.variables.end());
  if (!command.local_rank_flag.empty()) {
    command.arguments.push_back(command.local_rank_flag + "=" +
                                assigned.variables.at("LOCAL_RANK"));
  }
  const Future<Exit> exit = machine_.start(rank, assigned.node, command);
  nodes_[rank] = assigned.node;
  const Future<> output = when_all({forward(rank, Channel::out), forward(rank, Channel::err)});
  std::erase_if(rank_waits_, [](const Future<>& each) { return each.ready() && !each.error(); });
  rank_waits_.push_back(output);
  supervise(rank_waits_.emplace_back(watch(assigned, exit, output)));
  if (start_.freeze_timeout) supervise(watch_for_freeze(rank, exit, *start_.freeze_timeout));
}

void Agent::report_not_started(const Error& error) {
  coordinator_.send(NotStarted{error.what(), dynamic_cast<const UsageError*>(&error) != nullptr});
}

Future<> Agent::watch(RankAssignment assigned, Future<Exit> exit, Future<> output) {
  ++running_;
  const Exit how = co_await exit;
  coordinator_.send(Exited{assigned.rank, how, signals_sent_.contains(how.signal)});
  if (assigned.is_independent && !stopping_) co_await replace(assigned.rank, output);
  if (--running_ == 0) supervise(clean_up());
}

Future<> Agent::replace(Rank rank, Future<> output) try {
  {
    const Timer lingering = after(linger, [this, rank] { machine_.kill(rank); });
    co_await output;
  }
  machine_.kill(rank);
  const auto successor = co_await coordinator_.request(AskSuccessor{rank}, while_job_lasts);
  if (successor && !stopping_) start_rank(*successor);
} catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): on_peer_lost deals with it.
} catch (const Error& error) {
  report_not_started(error);
}

void Agent::handle(Kill kill) {
  if (nodes_[kill.rank] == kill.node) machine_.kill(kill.rank);
}

// It counts heartbeat intervals and not wall time, so that no rank is blamed when the whole host
// was suspended.
Future<> Agent::watch_for_freeze(Rank rank, Future<Exit> exit, Duration timeout) {
  for (Duration frozen{}; frozen <= timeout;) {
    co_await sleep(beat_interval_);
    if (exit.ready()) co_return;
    frozen = machine_.is_suspended(rank) ? frozen + beat_interval_ : Duration{};
  }
  coordinator_.send(Frozen{rank});
}

// It fails only once the coordinator is lost, which on_peer_lost deals with.
Future<> Agent::forward(Rank rank, Channel channel) {
  const auto printer = find<Messages<Output>>(coordinator_node, printer_name);
  for (bool open = true; open;) {
    Output output{rank, channel, co_await machine_.read(rank, channel)};
    open = !output.bytes.empty();
    co_await printer.request(std::move(output), while_job_lasts);
  }
}

void Agent::handle(Stop stop) {
  stopping_ = true;
  if (running_ == 0) supervise(clean_up());
  if (stop.signal != 0) signal(stop.signal);
  deadline_ = after(stop.grace, [this] {
    signal(SIGKILL);
    deadline_ = after(kill_timeout, [this] { supervise(clean_up()); });
  });
}

void Agent::signal(int number) {
  signals_sent_.insert(number);
  machine_.signal(number);
}

Future<> Agent::clean_up() {
  if (std::exchange(cleaning_up_, true)) co_return;
  const Timer lingering = after(linger, [this] { machine_.sweep(); });
  try {
    co_await when_all(rank_waits_);
  } catch (const PeerError&) {
    co_return;
  }
  machine_.sweep();
  bool is_late = false;
  const Timer exit_timer = after(exit_timeout, [&is_late] { is_late = true; });
  while (!machine_.is_empty() && !is_late) {
    co_await sleep(exit_poll);
    machine_.sweep();
  }
  coordinator_.send(Idle{});
}

void Agent::on_peer_lost(Rank peer, const std::string& /*reason*/) {
  if (peer == coordinator_node) part(Parting::orphaned);
}

void Agent::part(Parting why) {
  stopping_ = true;
  machine_.sweep();
  parted_.fulfil(why);
}

}  // namespace stretto::detail::inline actors
