// How a detached job outlives its coordinator. There is no log: the coordinator's state is one
// value, of which every agent holds a replica. Each host also has a standby coordinator.
//
//   - An agent renews a lease with its coordinator, and kills its ranks when that runs out. It has
//     promised to follow no other coordinator until some time after its last renewal.
//   - A coordinator grants leases only for as long as half of the agents have promised that. It
//     tells an agent to do something only once half of them hold the state that led to it.
//   - An agent that is free looks for a standby. One that gets the votes of more than half of the
//     agents takes over, from the newest of their replicas, in an epoch above all that they know.
//
// Any half meets any majority. So the ranks of the old coordinator are gone before the new one
// starts any, and the new one knows of all that the old one has done.
//
// Agents come and go. A replica lists the old electorate beside the new one until half of each hold
// it, and meanwhile every count must succeed in both.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "stretto/launch/job.hpp"
#include "stretto/runtime/support/wire_fields.hpp"
#include "stretto/transports/tcp/socket.hpp"

namespace stretto::detail::inline actors::control {

constexpr const char* replicator_name = "replicator";
constexpr const char* candidate_name = "candidate";

/// An agent passes over a standby that has not answered in this time.
constexpr Duration hail_timeout = std::chrono::seconds(2);
/// A standby that has no majority this long after its first voter came sends them all away.
constexpr Duration election_timeout = 3 * hail_timeout;

struct ReplicaVersion {
  std::int64_t epoch = 0;
  std::int64_t serial = 0;

  auto operator<=>(const ReplicaVersion&) const = default;
};

/// Agents, by their numbers.
using Electorate = std::set<int>;

struct Voter {
  int agent = 0;
  Host host;
  Endpoint standby;
};

struct Replica {
  ReplicaVersion version;
  /// The newest comes last.
  std::vector<Electorate> electorates;
  /// Their members, in the order in which their standbys are tried.
  std::vector<Voter> voters;
  /// Where the coordinator runs.
  Host seat;
  /// What the program needs to make a coordinator of this job.
  std::string plan;
  /// The encoded JobState, and the job's age at that time.
  std::string state;
  Duration uptime{};

  const Voter* find(int agent) const {
    const auto found = std::ranges::find(voters, agent, &Voter::agent);
    return found == voters.end() ? nullptr : &*found;
  }
};

// To the replicator, which runs beside the coordinator.

struct Lease {
  /// Counted from the request. It is not positive while a new coordinator has too few promises.
  Duration valid_for{};
  /// Only if the agent lacks it.
  std::optional<Replica> replica;
  /// The job is over, with this status.
  std::optional<int> final_status;
};

/// Sent as soon as the last one is answered, which it acknowledges.
struct Renew {
  ReplicaVersion held;
  using Reply = Lease;
};

// To a standby's candidate.

/// Answered with the newest version that an agent has ever brought to this standby.
struct Hail {
  using Reply = ReplicaVersion;
};

/// Answered with the new epoch, once a majority has come. An agent that the job has not is refused.
struct Enlist {
  Replica replica;
  /// The greatest epoch that the agent has followed or voted for.
  std::int64_t promised = 0;
  /// It tells the agent from another that a deposed coordinator has given the same number.
  std::uint16_t standby_port = 0;
  using Reply = std::int64_t;
};

/// The agent has promised that epoch.
struct Vote {};

}  // namespace stretto::detail::inline actors::control
