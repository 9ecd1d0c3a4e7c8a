#include "apps/doctor/diagnosis.hpp"

#include <array>
#include <charconv>
#include <span>

#include <fmt/format.h>

#include "stretto/launch/rank_info.hpp"
#include "stretto/transports/versions.hpp"

namespace stretto::detail::inline apps {
namespace {

using ProbedHosts = std::vector<ProbedHost>;

struct Component {
  const char* name;
  /// How serious it is if hosts have different versions of it.
  Health odd;
};

constexpr std::array components{
    Component{"Stretto", Health::fault},      Component{"LibTorch", Health::fault},
    Component{"UCX", Health::fault},          Component{"CUDA", Health::fault},
    Component{"cuDNN", Health::fault},        Component{"NCCL", Health::fault},
    Component{fact::driver, Health::warning}, Component{"glibc", Health::warning},
    Component{"libstdc++", Health::warning},  Component{"Python", Health::warning}};

std::string value(const ProbedHost& probed, const char* name) {
  const auto found = probed.facts.find(name);
  return found != probed.facts.end() ? found->second : "";
}

std::int64_t number(const ProbedHost& probed, const char* name) {
  const std::string text = value(probed, name);
  std::int64_t parsed = 0;
  std::from_chars(text.data(), text.data() + text.size(), parsed);
  return parsed;
}

// The text of the launcher's report shows at which stage reaching the host failed.
void check_access(FindingTable& table, const ProbedHost& probed) {
  const auto& [host, facts, failure] = probed;
  const auto says = [&text = failure](const char* words) { return text.find(words) != text.npos; };
  const bool is_cut_off = says("cannot reach the launcher");
  const bool has_no_program = says("status 126") || says("status 127") || says("cannot run");
  const bool got_in = !says("the agent on") || is_cut_off || has_no_program;

  const char* way = host.access == Access::srun ? "srun" : "ssh";
  const char* trial = host.access == Access::srun ? "srun -w" : "ssh";
  if (!got_in) {
    return table.add("access", host.name,
                     {failure, Health::fault,
                      fmt::format("make `{} {} true` work with no question asked, or see --rsh",
                                  trial, host.name)});
  }
  table.add("access", host.name, {host.access == Access::direct ? "this host" : way});
  if (is_cut_off) {
    table.add("reaches launcher", host.name,
              {failure, Health::fault, "let it connect to this host; see --port and --address"});
  } else if (!failure.empty()) {
    table.add("programs", host.name,
              {failure, Health::fault,
               has_no_program ? "install Stretto and its libraries there, at the same path as here"
                              : "run `stretto doctor` on that host itself"});
  } else {
    table.add("reaches launcher", host.name, {"yes"});
  }
  if (facts.contains(fact::rank_error)) {
    table.add("programs", host.name,
              {"stretto-rank does not start: " + facts.at(fact::rank_error), Health::fault,
               "install LibTorch there, or add its folder to LD_LIBRARY_PATH"});
  }
}

// The version that most hosts have. In a tie, the one that got there first wins.
std::string usual_version(const ProbedHosts& probed_hosts, const char* name) {
  std::map<std::string, int> votes;
  std::string usual;
  for (const ProbedHost& probed : probed_hosts) {
    const std::string version = value(probed, name);
    if (!version.empty() && ++votes[version] > votes[usual]) usual = version;
  }
  return usual;
}

// The usual version is taken to be the right one, except that Stretto's must be that of this
// launcher.
void check_version(FindingTable& table, const ProbedHosts& probed_hosts,
                   const Component& component) {
  const bool is_own = component.name == std::string_view("Stretto");
  const std::string usual = is_own ? stretto_build() : usual_version(probed_hosts, component.name);
  const Finding odd{.health = component.odd,
                    .remedy = usual == no_version
                                  ? "install it on the other hosts too"
                                  : fmt::format("install {}, as on {}", usual,
                                                is_own ? "this host" : "the other hosts")};
  for (const ProbedHost& probed : probed_hosts) {
    const std::string version = value(probed, component.name);
    Finding finding = version == usual ? Finding{} : odd;
    finding.found = version;
    if (!version.empty()) table.add(component.name, probed.host.name, std::move(finding));
  }
}

Finding check_gpus(const ProbedHost& probed, bool any_has_gpus) {
  const std::int64_t gpus = number(probed, fact::gpus);
  const std::string found =
      gpus == 0 ? "none" : one_line(fmt::format("{} {}", gpus, value(probed, fact::gpu_model)));
  if (!any_has_gpus) return {found};
  if (value(probed, "CUDA") == no_version) {
    return {found, Health::warning, "to train on GPUs, build with a LibTorch for CUDA"};
  }
  if (gpus < probed.host.ranks) {
    return {fmt::format("{}, for {} ranks", found, probed.host.ranks), Health::fault,
            "give it fewer slots, or check its driver and CUDA_VISIBLE_DEVICES"};
  }
  if (value(probed, "NCCL") == no_version) {
    return {found, Health::fault, "install NCCL, or add libnccl.so.2's folder to LD_LIBRARY_PATH"};
  }
  if (value(probed, fact::nvrtc) == no_version) {
    return {found, Health::warning,
            "NVRTC cannot compile, so attention does without cuDNN: install PyTorch's wheel whole"};
  }
  return {found};
}

// UCX works without /dev/shm, so too little room there is only a warning.
Finding check_shm(const ProbedHost& probed) {
  const std::int64_t mebibytes = number(probed, fact::shm_free_bytes) >> 20;
  if (mebibytes >= 1024) return {fmt::format("{} GiB free", mebibytes >> 10)};
  return {fmt::format("{} MiB free", mebibytes), Health::warning,
          "NCCL and PyTorch's data loaders may need more, as from `docker run --shm-size=2g`"};
}

Finding check_locked_memory(const ProbedHost& probed) {
  if (!probed.facts.contains(fact::lockable_bytes)) return {"unlimited"};
  return {fmt::format("at most {} KiB", number(probed, fact::lockable_bytes) >> 10),
          Health::warning,
          "RDMA needs `ulimit -l unlimited`, as from `docker run --ulimit memlock=-1`"};
}

Finding check_sharing(const ProbedHost& probed, const Folders& folders) {
  const std::string seen = value(probed, fact::shared_folder);
  if (seen == "yes") return {folders.shared + " is shared with this host"};
  if (seen.empty()) {
    return {folders.shared + " cannot be written here, so it was not tried", Health::warning,
            "name another with --folder"};
  }
  return {folders.shared + (seen == "no" ? " is not shared with this host" : " is missing"),
          folders.must_be_shared ? Health::fault : Health::warning,
          "mount it there, or copy the model and the data to the same path"};
}

}  // namespace

void diagnose_hosts(FindingTable& table, const ProbedHosts& probed_hosts, const Folders& folders) {
  ProbedHosts seen;
  for (const ProbedHost& probed : probed_hosts) {
    check_access(table, probed);
    if (probed.failure.empty()) seen.push_back(probed);
  }
  const bool any_has_gpus = std::ranges::any_of(
      seen, [](const ProbedHost& some) { return number(some, fact::gpus) > 0; });
  for (Component component : components) {
    // A rank on the CPU never loads NCCL.
    if (component.name == std::string_view("NCCL") && !any_has_gpus)
      component.odd = Health::warning;
    check_version(table, seen, component);
  }
  for (const ProbedHost& probed : seen) {
    const std::string& name = probed.host.name;
    table.add("GPUs", name, check_gpus(probed, any_has_gpus));
    if (any_has_gpus) table.add("locked memory", name, check_locked_memory(probed));
    table.add("/dev/shm", name, check_shm(probed));
    table.add("working folder", name,
              value(probed, fact::working_folder) == "yes"
                  ? Finding{folders.working}
                  : Finding{folders.working + " is missing", Health::fault,
                            "create it there, or launch from a folder that every host has"});
    table.add("shared folder", name, check_sharing(probed, folders));
  }
}

std::vector<Host> fit_to_link(const ProbedHosts& probed_hosts) {
  const std::string stretto = usual_version(probed_hosts, "Stretto");
  const std::string ucx = usual_version(probed_hosts, "UCX");
  std::vector<Host> hosts;
  for (const ProbedHost& probed : probed_hosts) {
    if (probed.failure.empty() && value(probed, "Stretto") == stretto &&
        value(probed, "UCX") == ucx) {
      hosts.push_back(probed.host);
    }
  }
  return hosts;
}

void diagnose_links(FindingTable& table, const ProbedHosts& ring, const std::string& failure) {
  const bool is_one_host = ring.front().host.name == ring.back().host.name;
  const auto hosts = std::span(ring).first(is_one_host ? 1 : ring.size());
  bool is_explained = failure.empty();
  for (const ProbedHost& probed : hosts) {
    if (!probed.facts.contains(fact::interface)) continue;
    std::string interface = value(probed, fact::interface);
    if (interface.empty()) interface = is_one_host ? "none is needed" : "left to UCX";
    table.add("interface", probed.host.name, {interface});
  }
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    const ProbedHost& probed = ring[rank];
    const std::string& name = probed.host.name;
    const std::string& next = ring[(rank + 1) % ring.size()].host.name;
    if (probed.facts.contains(fact::link_error)) {
      is_explained = true;
      table.add("link", name,
                {fmt::format("to {}: {}", next, value(probed, fact::link_error)), Health::fault,
                 "let the hosts reach each other on any port, or on those in UCX_TCP_PORT_RANGE; "
                 "--address picks another network"});
    } else if (probed.facts.contains(fact::latency)) {
      table.add("transport", name, {value(probed, fact::transport)});
      table.add("link", name,
                {fmt::format("to {}: {} one way, {}", next, value(probed, fact::latency),
                             value(probed, fact::bandwidth))});
    }
  }
  if (is_explained) return;
  for (const ProbedHost& probed : hosts) {
    table.add("link", probed.host.name,
              {"not measured: " + failure, Health::fault,
               "check the UCX_* variables and the firewalls between the hosts"});
  }
}

}  // namespace stretto::detail::inline apps
