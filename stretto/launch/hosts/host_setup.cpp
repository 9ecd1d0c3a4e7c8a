#include "stretto/launch/hosts/host_setup.hpp"

#include <algorithm>
#include <optional>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/launch/hosts/host_names.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/transports/cuda/settings.hpp"
#include "stretto/transports/tcp/socket.hpp"

namespace stretto::detail::inline launch {
namespace {

using Variables = std::map<std::string, std::string>;

std::optional<std::string> look_up(const Variables& variables, const std::string& name) {
  const auto found = variables.find(name);
  return found != variables.end() ? std::optional(found->second) : std::nullopt;
}

std::string address_in_job(const HostFacts& host, const std::vector<HostFacts>& all) {
  return all.size() == 1 ? loopback_address : address_among(host, all);
}

HostSetup set_up(const Job& job, int host, const std::vector<HostFacts>& all) {
  const HostFacts& facts = all[host];
  HostSetup setup{.command = job.command};
  Variables& variables = setup.command.variables;
  if (const auto devices = choose_devices(job, job.hosts[host], facts.variables)) {
    variables[devices_variable] = *devices;
  }
  if (all.size() > 1) {
    setup.interface = look_up(facts.interfaces, address_in_job(facts, all)).value_or("");
  }

  // UCX spins for 0.4 s as it loads, in case other threads are inside the functions that it
  // patches. Our own program loads it before main(), and each restart would pay for that.
  if (STRETTO_UCX_HAS_GRACE && job.built_in && !facts.variables.contains(grace_variable)) {
    variables.try_emplace(grace_variable, "1ms");
  }

  // The rest is for programs that bring their own rendezvous, as torch.distributed does.
  variables.try_emplace("MASTER_ADDR", address_in_job(all.front(), all));
  variables.try_emplace("MASTER_PORT", std::to_string(all.front().free_port));
  const auto prefer = [&](const std::string& name, const std::string& value) {
    if (!setup.interface.empty() && !facts.variables.contains(name)) {
      variables.try_emplace(name, value);
    }
  };
  prefer("GLOO_SOCKET_IFNAME", setup.interface);
  // The agent has not read an NCCL_CONF_FILE that is set only for its ranks.
  const auto conf = variables.find("NCCL_CONF_FILE");
  if (conf == variables.end() || !nccl_setting_in(conf->second, nccl_interface_variable)) {
    prefer(nccl_interface_variable, "=" + setup.interface);
  }
  return setup;
}

}  // namespace

// The coordinator's own host can reach the coordinator through any interface. So it uses the
// address at which the other hosts reached it.
std::string address_among(const HostFacts& host, const std::vector<HostFacts>& all) {
  if (host.is_apart()) return host.address;
  const auto other = std::ranges::find_if(all, &HostFacts::is_apart);
  return other != all.end() ? other->hub_address : host.address;
}

std::vector<HostSetup> set_up_hosts(const Job& job, const std::vector<HostFacts>& facts) {
  std::vector<HostSetup> setups;
  setups.reserve(facts.size());
  for (int host = 0; host < std::ssize(facts); ++host) setups.push_back(set_up(job, host, facts));
  return setups;
}

std::optional<std::string> choose_devices(const Job& job, const Host& host, const Variables& own) {
  std::optional<std::string> given = look_up(job.command.variables, devices_variable);
  if (!given) given = look_up(own, devices_variable);
  if (!given) given = job.default_devices;
  if (!given) {
    return host.slots.empty() ? given : fmt::to_string(fmt::join(host.slots, ","));
  }
  const std::vector<std::string> entries = device_entries(*given);
  if (entries.empty() || !job.takes_gpus) return given;

  const int needed = host.slots.empty() ? host.ranks : host.slots.back() + 1;
  if (needed > std::ssize(entries)) {
    throw UsageError(fmt::format(
        "{} needs {} GPUs for its ranks, and {}={:?} names {}; start fewer ranks there, or set it "
        "to nothing to use no GPU",
        host.name, needed, devices_variable, *given, entries.size()));
  }
  std::vector<std::string> chosen;
  chosen.reserve(host.slots.size());
  for (const int slot : host.slots) chosen.push_back(entries[slot]);
  return fmt::to_string(fmt::join(host.slots.empty() ? entries : chosen, ","));
}

// CUDA stops reading the list at the first entry that names no device, such as -1.
std::vector<std::string> device_entries(std::string_view value) {
  std::vector<std::string> entries;
  for (const std::string_view entry : split_list(value, ',')) {
    const bool is_number = entry.find_first_not_of("0123456789") == std::string_view::npos;
    if (entry.empty() || !(is_number || entry.starts_with("GPU-") || entry.starts_with("MIG-"))) {
      break;
    }
    entries.emplace_back(entry);
  }
  return entries;
}

}  // namespace stretto::detail::inline launch
