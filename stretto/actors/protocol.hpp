// All that a job's coordinator, agents and ranks say to each other. Agents and ranks talk only to
// the actors on the coordinator's node, which know a sender by its node's number.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "stretto/launch/console/console.hpp"
#include "stretto/launch/exit_status.hpp"
#include "stretto/launch/hosts/host_setup.hpp"
#include "stretto/launch/job.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/runtime/actor_ref.hpp"
#include "stretto/transports/links/replaceable_peers.hpp"

namespace stretto::detail::inline actors::control {

constexpr Rank coordinator_node = 0;
constexpr const char* coordinator_name = "coordinator";
constexpr const char* address_book_name = "address book";
constexpr const char* printer_name = "printer";
constexpr const char* agent_name = "agent";
constexpr const char* rank_name = "rank";

/// The timeout of a request that needs none: the coordinator replies, ends the job or is lost.
constexpr Duration while_job_lasts = Duration::max();

// To the coordinator, from anyone.

/// A heartbeat.
struct Beat {};

/// A signal has asked the job to stop.
struct Interrupt {
  int signal = 0;
};

// To the coordinator, from an agent.

/// An agent's first message.
struct RegisterAgent {
  HostFacts host;
};

/// The program of the ranks could not be run.
struct NotStarted {
  std::string why;
  /// The user's command is at fault.
  bool usage = false;
};

struct Exited {
  Rank rank = 0;
  Exit exit;
  /// Its agent ended it, so its exit is a consequence of a failure and not the cause.
  bool stopped = false;
};

/// A rank's process has been suspended for too long. Heartbeats would miss that before the rank has
/// joined and after it has left.
struct Frozen {
  Rank rank = 0;
};

struct RankAssignment {
  Rank rank = 0;
  Rank node = 0;
  /// The command's own variables win over these.
  std::map<std::string, std::string> variables;
  /// When it ends, the agent asks for a successor.
  bool is_independent = false;
};

/// Nothing is left of an independent rank's process. Answered with the next, if it is to have one.
struct AskSuccessor {
  Rank rank = 0;
  using Reply = std::optional<RankAssignment>;
};

/// No process of the job is left on this host, and all their output has been printed.
struct Idle {};

// To the coordinator, from a rank.

struct JoinReply {
  RankPosition position;
  Duration stall_timeout = std::chrono::minutes(10);
  bool single_host = true;
  /// The network interface that leads to the other hosts. Empty if unknown.
  std::string interface;
  int restarts = 0;
  bool may_restart = false;
  /// As Job::snapshot_every.
  std::optional<std::int64_t> snapshot_every;
  /// For external ranks on several hosts: the coordinator's address on the network that joins them.
  std::string hub_address;
  bool has_faults = false;
  std::vector<Rank> independent;
  /// For the ranks that have been replaced, the number of the present process on the data path.
  std::map<Rank, Rank> processes;
  /// As Job::most_ranks.
  int most_ranks = 0;
  /// The step that the ranks before a resize have saved to disk, or 0.
  std::int64_t resized_after = 0;
  bool has_goodput = false;
  /// Within this, a rank reports a peer or a GPU that does not answer. Without it, none does.
  std::optional<Duration> heartbeat_timeout;

  Rank own_process() const {
    const auto found = processes.find(position.rank);
    return found == processes.end() ? position.rank : found->second;
  }
};

/// Answered once every rank has sent it, if their profiles agree.
struct Join {
  Profile profile;
  using Reply = JoinReply;
};

/// Answered once every rank has sent it. After the last barrier, a rank is free to exit.
struct JobBarrier {
  bool last = false;
  using Reply = void;
};

/// Where a rank thinks that its failure comes from.
enum class Blame : std::uint8_t { own, usage, peer, stall };

/// An exception has ended a rank's work. Answered once the rank may exit.
struct Fail {
  Blame blame = Blame::own;
  std::string message;
  /// After a stall of a call that had a timeout of its own.
  std::optional<Duration> own_timeout;
  /// A rank that computes wrongly. `message` then completes "rank 2 (node1) ...".
  std::optional<Rank> culprit;
  using Reply = void;
};

/// Rank 0 of the back end's job is about to go, and its coordinator with it. Answered once the
/// ranks that stay have been told.
struct Retire {
  using Reply = void;
};

/// A snapshot or a checkpoint holds this step, which counts as progress.
struct Committed {
  std::int64_t step = 0;
};

/// This rank will stop the job by itself when asked to. Answered with the signal that asks.
struct AwaitStopSignal {
  using Reply = int;
};

/// The job stops early and on purpose.
struct Stopped {
  int status = 0;
  std::string report;
  using Reply = void;
};

/// The ranks of an elastic job have two copies of their state on their own hosts. Until the reply,
/// a failure may take the job back to the hosts before a resize, so they must not write over the
/// snapshots that were taken there.
struct Settle {
  using Reply = void;
};

/// Rank 0's checkpointer will save for a resize when it is asked to. The reply says whether it must
/// save to disk, because a snapshot would not outlast the change of hosts.
struct AwaitResize {
  /// It could not save for the last one.
  bool has_declined = false;
  using Reply = bool;
};

/// All ranks have saved this step, and wait to be ended. It is never answered.
struct ReadyToResize {
  std::int64_t step = 0;
  using Reply = void;
};

/// Rank 0's checkpointer has come as far as this step.
struct Stepped {
  std::int64_t step = 0;
  /// By loading it.
  bool is_restored = false;
  /// How long saves have held it up since it last said so.
  Duration saving{};
};

// To the coordinator, from the launcher.

/// An elastic job's hostfile has changed to this.
struct OfferHosts {
  std::vector<Host> hosts;
};

/// In a detached job, an agent's command exits with this once none of its processes is left.
constexpr int agent_gone_status = 86;

/// The process that runs this host's agent (ssh, srun or the agent itself) has ended.
struct AgentExited {
  int host = 0;
  Exit exit;
};

/// That process has written this to its standard error.
struct AgentStderr {
  int host = 0;
  std::string bytes;
};

// To the address book, from a rank.

struct Publish {
  std::string address;
};

struct Lookup {
  Rank node = 0;
  using Reply = std::string;
};

// To the printer, from an agent.

/// Answered once printed. No bytes mean that the channel has closed.
struct Output {
  Rank rank = 0;
  Channel channel = Channel::out;
  std::string bytes;
  using Reply = void;
};

// To an agent.

struct Start {
  Command command;
  std::vector<RankAssignment> ranks;
  bool keeps_snapshots = false;
  /// How long a rank may be suspended, if not for ever.
  std::optional<Duration> freeze_timeout;
};

/// The job goes on without this host for now, so its snapshots are of no more use.
struct Standby {};

/// Sends every rank this signal, if it is not 0, and kills those that outlast the grace.
struct Stop {
  int signal = 0;
  Duration grace{};
};

/// Kills an independent rank, if that node is still its process.
struct Kill {
  Rank rank = 0;
  Rank node = 0;
};

// To a rank.

struct Abort {
  std::string cause;
};

/// The coordinator is about to go, which is no failure. These are the ranks' addresses.
struct Retired {
  std::vector<std::string> addresses;
};

// To an agent or a rank.

/// The job has given up on this process, which must end at once.
struct Evict {};

using ToCoordinator =
    Messages<Beat, Interrupt, RegisterAgent, NotStarted, Exited, Frozen, AskSuccessor, Idle, Join,
             JobBarrier, Fail, Committed, AwaitStopSignal, Stopped, Settle, AwaitResize,
             ReadyToResize, Stepped, OfferHosts, AgentExited, AgentStderr>;
using ToAddressBook = Messages<Publish, Lookup>;
using ToAgent = Messages<Start, Stop, Kill, Standby, Evict>;
using ToRank = Messages<Abort, Succession, Retired, Beat, Evict>;

/// How long a rank has to unwind once its job has failed. All must be gone within a second.
constexpr Duration failure_grace = std::chrono::milliseconds(400);

}  // namespace stretto::detail::inline actors::control
