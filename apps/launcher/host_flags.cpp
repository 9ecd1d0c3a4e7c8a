#include "apps/launcher/host_flags.hpp"

#include <algorithm>
#include <cstdlib>

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "stretto/launch/hosts/host_command.hpp"
#include "stretto/launch/hosts/host_setup.hpp"
#include "stretto/launch/hosts/hostfile.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/hosts/selection.hpp"
#include "stretto/launch/hosts/slurm.hpp"
#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

// It may be a pipe, as `--hostfile <(...)` makes it.
std::vector<Host> read_hostfile(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.number() < 0) refuse(path, "cannot be read as a hostfile: " + last_system_error());
  if (fs::is_directory(path)) refuse(path, "is a folder, not a hostfile");
  return parse_hostfile(read_up_to(file.number(), max_hostfile_bytes + 1), shown(path));
}

Access access_to(const Host& host) {
  const bool is_this_host =
      host.user.empty() && host.port == 0 && (host.name == "localhost" || host.name == host_name());
  return is_this_host ? Access::direct : Access::remote_shell;
}

std::vector<Host> offered_hosts(const HostFlags& flags, std::vector<Host> allocated, int ranks) {
  if (!flags.hostfile.empty()) return read_hostfile(flags.hostfile);
  if (!flags.list.empty()) return parse_host_list(flags.list, "--hosts");
  if (!allocated.empty()) {
    if (is_one_of_many_tasks()) {
      throw UsageError(
          "srun has started this launcher several times, and each would take the whole "
          "allocation; start it once, without srun, or give each --hosts localhost:N");
    }
    // On one host, -n may exceed the allocation's slots, as it may outside Slurm.
    if (allocated.size() == 1 && ranks <= max_ranks_per_host) {
      allocated.front().ranks = std::max(allocated.front().ranks, ranks);
    }
    return allocated;
  }
  if (ranks > max_ranks_per_host) {
    throw UsageError(fmt::format("-n is {}, and one host runs from 1 to {} ranks; see --hostfile",
                                 ranks, max_ranks_per_host));
  }
  return {{"localhost", std::max({ranks, visible_gpus(), 1})}};
}

/// Hosts that differed in these would load other libraries, or set them up otherwise.
bool is_shared(std::string_view variable) {
  constexpr std::array names{"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_DEVICE_ORDER"};
  constexpr std::array prefixes{"UCX_", "NCCL_", "FI_", "OFI_NCCL_", "PYTORCH_", "TORCH_"};
  return std::ranges::count(names, variable) > 0 ||
         std::ranges::any_of(prefixes,
                             [&](const char* start) { return variable.starts_with(start); });
}

// $PWD is likelier to be valid on other hosts than the path with its symbolic links resolved.
std::string working_folder() {
  const char* named = std::getenv("PWD");
  std::error_code error;
  if (named != nullptr && named[0] == '/' && fs::equivalent(named, ".", error)) return named;
  return fs::current_path();
}

}  // namespace

std::vector<Host> choose_hosts(const HostFlags& flags, int ranks) {
  const std::vector<Host> allocated = allocated_hosts();
  std::vector<Host> hosts =
      select_slots(offered_hosts(flags, allocated, ranks), flags.include, flags.exclude);

  for (Host& host : hosts) {
    // Even this host goes through srun, or its ranks might get none of the allocation's GPUs.
    const auto allocation = std::ranges::find(allocated, host.name, &Host::name);
    if (allocation != allocated.end() && flags.remote_shell.empty()) {
      host.access = Access::srun;
      host.allocated_gpus = allocation->allocated_gpus;
    } else {
      host.access = access_to(host);
    }
  }
  return hosts;
}

Host as_seen_from_here(Host host, const std::string& launchers_host) {
  if (host.access == Access::srun) return host;
  if (host.name == "localhost" && host.access == Access::direct) host.name = launchers_host;
  host.access = access_to(host);
  return host;
}

LaunchOptions make_launch_options(const HostFlags& flags) {
  LaunchOptions launch_options{.address = flags.address,
                               .port = static_cast<std::uint16_t>(flags.port)};
  if (!flags.remote_shell.empty())
    launch_options.remote_shell = split_words(flags.remote_shell, "--rsh");
  if (!flags.prefix.empty()) launch_options.prefix = split_words(flags.prefix, "--command-prefix");
  return launch_options;
}

void share_environment(Job& job) {
  Command& command = job.command;
  command.folder = working_folder();
  command.variables.try_emplace("PWD", command.folder);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string name(text.substr(0, text.find('=')));
    const std::string value(text.substr(std::min(name.size() + 1, text.size())));
    if (is_shared(name)) command.variables.try_emplace(name, value);
    // A UUID means nothing on another host.
    const bool has_uuid = value.find("GPU-") != value.npos || value.find("MIG-") != value.npos;
    if (name == devices_variable && !has_uuid) job.default_devices = value;
  }
}

}  // namespace stretto::detail::inline apps
