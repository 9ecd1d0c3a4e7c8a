#include "stretto/launch/rendezvous/external_rank.hpp"

#include <array>
#include <charconv>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/launch/job.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline launch {
namespace {

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  /// Together, these variables tell one of its jobs from another.
  std::array<const char*, 3> job_name;
};

// Open MPI draws this key from /dev/urandom for each job, and gives it to the ranks alone.
constexpr const char* open_mpi_key = "OMPI_MCA_orte_precondition_transports";

constexpr Launcher process_group{"torch.distributed",        process_group_variable,
                                 "STRETTO_GROUP_SIZE",       "STRETTO_GROUP_LOCAL_RANK",
                                 "STRETTO_GROUP_LOCAL_SIZE", {"STRETTO_GROUP_NAME"}};
constexpr Launcher torchrun{
    "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"TORCHELASTIC_RUN_ID"}};
constexpr Launcher open_mpi{"mpirun",
                            "OMPI_COMM_WORLD_RANK",
                            "OMPI_COMM_WORLD_SIZE",
                            "OMPI_COMM_WORLD_LOCAL_RANK",
                            "OMPI_COMM_WORLD_LOCAL_SIZE",
                            {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", open_mpi_key}};
constexpr Launcher mpich{"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
constexpr Launcher srun{
    "srun",          "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID", nullptr,        {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"}};

class Reader {
 public:
  explicit Reader(const Environment& environment) : environment_(environment) {}

  std::string text(const char* name) const {
    const char* value = name != nullptr ? environment_(name) : nullptr;
    return value != nullptr ? value : "";
  }
  bool has(const char* name) const { return !text(name).empty(); }

  template <class T>
  std::optional<T> number(const char* name, T least, T most) const {
    const std::string given = text(name);
    if (given.empty()) return std::nullopt;
    T value{};
    const auto [rest, error] = std::from_chars(given.data(), given.data() + given.size(), value);
    if (error != std::errc() || *rest != '\0' || !(value >= least && value <= most)) {
      throw UsageError(
          fmt::format("{}={:?} is not a number from {} to {}", name, given, least, most));
    }
    return value;
  }

  Duration seconds(const char* name, Duration otherwise) const {
    const std::chrono::duration<double> given(
        number(name, 0.1, 1e7).value_or(to_seconds(otherwise)));
    return std::chrono::duration_cast<Duration>(given);
  }

 private:
  const Environment& environment_;
};

// The shell of `salloc` or `srun --pty` is a step too, and its user is about to start a job.
bool is_slurm_shell(const Reader& read) {
  constexpr std::int64_t first_special_step = 0xfffffff0;
  const auto step = read.number<std::int64_t>("SLURM_STEP_ID", -16, 0xffffffff).value_or(0);
  return read.has("SLURM_PTY_PORT") || step < 0 || step >= first_special_step;
}

// torchrun may run under mpirun, and either under srun. Any of them may start mp.spawn.
const Launcher* innermost(const Reader& read) {
  for (const Launcher* launcher : {&process_group, &torchrun, &open_mpi, &mpich, &srun}) {
    if (!read.has(launcher->rank) || !read.has(launcher->size)) continue;
    // `srun --mpi=pmi2` sets MPICH's rank and size too.
    if (launcher == &mpich && !read.has(mpich.local_rank) && read.has(srun.size)) continue;
    return launcher == &srun && is_slurm_shell(read) ? nullptr : launcher;
  }
  return nullptr;
}

std::string name_job(const Reader& read, const Launcher& launcher,
                     const ExternalRank& external_rank) {
  std::string name = &launcher == &process_group ? "" : read.text("MASTER_PORT");
  for (const char* variable : launcher.job_name) {
    if (read.has(variable)) name += "\n" + read.text(variable);
  }
  if (name.empty() && !external_rank.is_on_one_host() && external_rank.size > 1) {
    throw UsageError(
        fmt::format("{} and {} make this one of {} ranks, but nothing says where the others are: "
                    "give every rank the same MASTER_ADDR and MASTER_PORT",
                    launcher.rank, launcher.size, external_rank.size));
  }
  return fmt::format("{}\n{}", external_rank.size, name.empty() ? std::to_string(getppid()) : name);
}

// Open MPI's key serves only if one mpirun spans the job. With an mpirun on each host, the keys
// differ.
std::string given_secret(const Reader& read, const Launcher& launcher) {
  const bool spans_job =
      &launcher == &open_mpi || read.text(open_mpi.size) != read.text(open_mpi.local_size);
  const std::string own = read.text(secret_variable);
  return spans_job && own.size() < min_secret_bytes ? own + read.text(open_mpi_key) : own;
}

}  // namespace

std::optional<ExternalRank> find_external_rank(const Environment& environment) {
  const Reader read(environment);
  const Launcher* launcher = innermost(read);
  if (launcher == nullptr) return std::nullopt;

  ExternalRank external_rank{.launcher = launcher->name,
                             .size = *read.number(launcher->size, 1, max_ranks)};
  external_rank.rank = *read.number(launcher->rank, 0, external_rank.size - 1);
  external_rank.local_size = read.number(launcher->local_size, 1, external_rank.size);
  external_rank.ranks_per_host = external_rank.local_size.value_or(1);
  if (launcher == &srun) {
    const std::optional<int> hosts = read.number("SLURM_STEP_NUM_NODES", 1, max_ranks);
    if (hosts == 1) external_rank.local_size = external_rank.size;
    if (hosts) external_rank.ranks_per_host = (external_rank.size + *hosts - 1) / *hosts;
    external_rank.cores = read.number("SLURM_CPUS_PER_TASK", 1, max_ranks);
  }
  external_rank.local_rank = read.number(launcher->local_rank, 0,
                                         external_rank.local_size.value_or(external_rank.size) - 1);

  // torchrun shows all its ranks the same GPUs. The other launchers can bind GPUs to each rank.
  // SLURM_GPUS_PER_TASK does not show that, since it is set even with --gpu-bind=none.
  const std::string gpus = read.text("CUDA_VISIBLE_DEVICES");
  const std::string binding = read.text("SLURMD_TRES_BIND") + read.text("SLURM_TRES_BIND");
  external_rank.has_own_gpu =
      (launcher != &torchrun && !gpus.empty() && gpus.find(',') == gpus.npos) ||
      (launcher == &srun && binding.find("gpu:per_task") != binding.npos);

  external_rank.master = read.text("MASTER_ADDR");
  external_rank.job_name = name_job(read, *launcher, external_rank);
  external_rank.port = read.number<std::uint16_t>(port_variable, 1, UINT16_MAX).value_or(0);
  external_rank.secret = given_secret(read, *launcher);
  external_rank.shared_folder = read.text(folder_variable);
  if (external_rank.shared_folder.empty()) {
    // TMPDIR would not do, since a launcher may set it differently for each rank.
    external_rank.shared_folder = external_rank.is_on_one_host() ? "/tmp" : read.text("HOME");
    if (!external_rank.is_on_one_host()) external_rank.local_folder = "/tmp";
  }
  external_rank.heartbeat_timeout =
      read.seconds(heartbeat_timeout_variable, external_rank.heartbeat_timeout);
  external_rank.stall_timeout = stall_timeout_of_external_ranks(environment);
  return external_rank;
}

ExternalRank backend_rank(Rank rank, int size, Duration timeout, const Environment& environment) {
  if (size > max_ranks) {
    throw UsageError(fmt::format("a job has at most {} ranks, not {}", max_ranks, size));
  }
  const Reader read(environment);
  return {.launcher = process_group.name,
          .rank = rank,
          .size = size,
          .master = read.text("MASTER_ADDR"),
          .secret = read.text(secret_variable),
          .heartbeat_timeout =
              read.seconds(heartbeat_timeout_variable, ExternalRank{}.heartbeat_timeout),
          .stall_timeout = timeout,
          .is_backend = true};
}

Duration stall_timeout_of_external_ranks(const Environment& environment) {
  return Reader(environment).seconds(stall_timeout_variable, ExternalRank{}.stall_timeout);
}

}  // namespace stretto::detail::inline launch
