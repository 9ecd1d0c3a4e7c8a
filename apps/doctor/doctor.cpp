// `stretto doctor`. It reaches the hosts as a job does, so it finds what a job would: first each
// host in a job of its own, then those that answered in one job that measures the links.
#include <memory>

#include <CLI/CLI.hpp>
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "apps/cli/commands.hpp"
#include "apps/cli/config_file.hpp"
#include "apps/cli/launch_flags.hpp"
#include "apps/doctor/diagnosis.hpp"
#include "apps/doctor/probe_jobs.hpp"
#include "stretto/launch/exit_status.hpp"
#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

struct Flags {
  LaunchFlags launch;
  std::optional<std::string> folder;
};

// A file with a new name. A host that sees it shares the folder.
class MarkerFile {
 public:
  explicit MarkerFile(const Folders& folders) : path_(folders.shared + "/.stretto-doctor-XXXXXX") {
    if (Descriptor(mkostemp(path_.data(), O_CLOEXEC)).number() >= 0) return;
    if (folders.must_be_shared) {
      throw UsageError(
          fmt::format("--folder {:?} cannot be written: {}", folders.shared, last_system_error()));
    }
    path_.clear();
  }
  MarkerFile(const MarkerFile&) = delete;
  MarkerFile& operator=(const MarkerFile&) = delete;
  ~MarkerFile() { unlink(path_.c_str()); }

  /// Empty if the folder cannot be written.
  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

std::vector<ProbedHost> examine_hosts(const Job& model, const Folders& folders) {
  const MarkerFile marker(folders);
  Job lone = model;
  lone.command.arguments.insert(lone.command.arguments.end(),
                                {"host", folders.working, marker.path()});
  lone.hosts.clear();
  std::vector<Job> jobs(model.hosts.size(), lone);
  for (std::size_t host = 0; host < jobs.size(); ++host) {
    jobs[host].hosts.emplace_back(model.hosts[host]).ranks = 1;
  }
  std::vector<ProbedHost> probed_hosts;
  for (const ProbeJob& probe_job : run_probe_jobs(jobs)) {
    probed_hosts.push_back({model.hosts[probed_hosts.size()],
                            read_facts(probe_job.output, "[rank 0] "), probe_job.failure});
  }
  return probed_hosts;
}

// One rank on each host, or two if there is only one.
void examine_links(FindingTable& table, Job job, const std::vector<ProbedHost>& probed_hosts) {
  job.command.arguments.emplace_back("links");
  job.hosts = fit_to_link(probed_hosts);
  std::vector<ProbedHost> ring;
  for (Host& host : job.hosts) {
    host.ranks = 1;
    ring.push_back({host});
  }
  if (ring.empty()) return;
  if (ring.size() == 1) {
    ring.push_back(ring.front());
    job.hosts.front().ranks = 2;
  }
  const ProbeJob probe_job = run_probe_jobs({job}).front();
  for (std::size_t rank = 0; rank < ring.size(); ++rank) {
    ring[rank].facts = read_facts(probe_job.output, fmt::format("[rank {}] ", rank));
  }
  diagnose_links(table, ring, probe_job.failure);
}

int examine(const Flags& flags) {
  const Program probe{.arguments = {sibling_program("stretto-probe")}, .takes_gpus = false};
  if (flags.launch.dry_run) return launch_job(flags.launch, probe);
  Job job = make_job(flags.launch, probe);
  job.log_folder.clear();
  // The probe does not start in the working folder, so that a host which lacks it can still be
  // examined.
  Folders folders{.working = std::exchange(job.command.folder, ""),
                  .must_be_shared = flags.folder.has_value()};
  if (folders.working.empty()) folders.working = fs::current_path();
  folders.shared =
      flags.folder ? (fs::path(folders.working) / *flags.folder).string() : folders.working;

  FindingTable table(job.hosts.size());
  try {
    const std::vector<ProbedHost> probed_hosts = examine_hosts(job, folders);
    diagnose_hosts(table, probed_hosts, folders);
    examine_links(table, job, probed_hosts);
  } catch (const Interrupted& interrupt) {
    return status_of_signal(interrupt.signal);
  }
  fmt::print("{}", table.text());
  return table.count(Health::fault) > 0 ? 1 : 0;
}

}  // namespace

Action define_doctor(CLI::App& command) {
  auto flags = std::make_shared<Flags>();
  add_launch_flags(command, flags->launch);
  command
      .add_option("--folder", flags->folder, "A folder that every host must share with this one")
      ->type_name("DIR");
  add_config_flag(command);
  command.footer("Example: stretto doctor --hostfile hosts.txt --folder /data");
  return [flags] { return examine(*flags); };
}

}  // namespace stretto::detail::inline apps
