// A rank that another launcher has started: torchrun, mpirun, srun or mp.spawn. Such a job has no
// agents, and all that a rank knows of it at first is in that launcher's variables.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline launch {

/// An external rank's settings, which `stretto run` takes as flags.
constexpr const char* heartbeat_timeout_variable = "STRETTO_HEARTBEAT_TIMEOUT";
constexpr const char* stall_timeout_variable = "STRETTO_STALL_TIMEOUT";
constexpr const char* port_variable = "STRETTO_PORT";
constexpr const char* secret_variable = "STRETTO_SECRET";
constexpr const char* folder_variable = "STRETTO_RENDEZVOUS";
/// The Python package sets this and the other STRETTO_GROUP_ variables while it joins with the
/// ranks of a torch.distributed process group.
constexpr const char* process_group_variable = "STRETTO_GROUP_RANK";
constexpr std::size_t min_secret_bytes = 16;

struct ExternalRank {
  /// As in "torchrun".
  std::string launcher;
  Rank rank = 0;
  int size = 1;
  /// Not every launcher gives these.
  std::optional<int> local_rank;
  std::optional<int> local_size;
  /// This is the average if the launcher does not give `local_size`.
  int ranks_per_host = 1;
  /// The number of cores that the launcher has set aside for each rank.
  std::optional<int> cores;
  /// The launcher shows this rank only GPUs of its own, so it takes the first.
  bool has_own_gpu = false;
  /// MASTER_ADDR, or empty.
  std::string master;
  /// Equal on the ranks of one job, and different for any other that runs at the same time.
  std::string job_name;
  /// 0 leaves the choice of rank 0's port to Stretto.
  std::uint16_t port = 0;
  /// What the user or the launcher has given every rank, and nobody else.
  std::string secret;
  /// Folders for the rendezvous file. All ranks are likely to see the first, and the ranks of one
  /// host the second. Either may be empty.
  std::string shared_folder;
  std::string local_folder;
  Duration heartbeat_timeout = std::chrono::seconds(10);
  Duration stall_timeout = std::chrono::minutes(10);
  /// The job is that of the torch.distributed back end, and the process outlives it. So a failure
  /// is only an exception, with no report and no exit, and a rank leaves without the others.
  bool is_backend = false;

  /// Whether the launcher says that all ranks share a host. They may do so even if it does not say.
  bool is_on_one_host() const { return local_size == size; }
  /// Whether `secret` is long enough to be random, so that the job's secret may be derived from it
  /// alone.
  bool has_secret() const { return secret.size() >= min_secret_bytes; }
};

/// Gives a variable's value, or null.
using Environment = std::function<const char*(const char* name)>;

/// Gives nothing if no such launcher started this process. If launchers are nested, the innermost
/// counts. Throws UsageError if its variables make no sense.
std::optional<ExternalRank> find_external_rank(const Environment& environment = &std::getenv);

/// A rank of the torch.distributed back end. No launcher's variables count for it.
ExternalRank backend_rank(Rank rank, int size, Duration timeout,
                          const Environment& environment = &std::getenv);

/// The stall timeout that an external rank would have, from STRETTO_STALL_TIMEOUT.
Duration stall_timeout_of_external_ranks(const Environment& environment = &std::getenv);

}  // namespace stretto::detail::inline launch
