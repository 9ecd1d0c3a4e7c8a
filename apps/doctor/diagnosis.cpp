#include "apps/doctor/diagnosis.hpp"

#include <array>
#include <charconv>
#include <span>

#include <fmt/format.h>

#include "stretto/launch/rank_info.hpp"
#include "stretto/transports/versions.hpp"

namespace stretto::detail {
namespace {

using Patients = std::vector<Patient>;

struct Component {
  const char* name;
  /// What it is for hosts to differ in it.
  Health odd;
};

constexpr std::array components{
    Component{"Stretto", Health::fault},      Component{"LibTorch", Health::fault},
    Component{"UCX", Health::fault},          Component{"CUDA", Health::fault},
    Component{"cuDNN", Health::fault},        Component{"NCCL", Health::fault},
    Component{fact::driver, Health::warning}, Component{"glibc", Health::warning},
    Component{"libstdc++", Health::warning},  Component{"Python", Health::warning}};

std::string value(const Patient& patient, const char* name) {
  const auto found = patient.facts.find(name);
  return found != patient.facts.end() ? found->second : "";
}

std::int64_t number(const Patient& patient, const char* name) {
  const std::string text = value(patient, name);
  std::int64_t parsed = 0;
  std::from_chars(text.data(), text.data() + text.size(), parsed);
  return parsed;
}

// The launcher's report says how far it got.
void check_access(FindingTable& table, const Patient& patient) {
  const auto& [host, facts, failure] = patient;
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

// That of most hosts, or of the first among equals.
std::string usual_version(const Patients& patients, const char* name) {
  std::map<std::string, int> votes;
  std::string usual;
  for (const Patient& patient : patients) {
    const std::string version = value(patient, name);
    if (!version.empty() && ++votes[version] > votes[usual]) usual = version;
  }
  return usual;
}

// The usual version is taken to be the right one, but Stretto's is that of this launcher.
void check_version(FindingTable& table, const Patients& patients, const Component& component) {
  const bool is_own = component.name == std::string_view("Stretto");
  const std::string usual = is_own ? stretto_build() : usual_version(patients, component.name);
  const Finding odd{.health = component.odd,
                    .remedy = usual == no_version
                                  ? "install it on the other hosts too"
                                  : fmt::format("install {}, as on {}", usual,
                                                is_own ? "this host" : "the other hosts")};
  for (const Patient& patient : patients) {
    const std::string version = value(patient, component.name);
    Finding finding = version == usual ? Finding{} : odd;
    finding.found = version;
    if (!version.empty()) table.add(component.name, patient.host.name, std::move(finding));
  }
}

Finding check_gpus(const Patient& patient, bool any_has_gpus) {
  const std::int64_t gpus = number(patient, fact::gpus);
  const std::string found =
      gpus == 0 ? "none" : one_line(fmt::format("{} {}", gpus, value(patient, fact::gpu_model)));
  if (!any_has_gpus) return {found};
  if (value(patient, "CUDA") == no_version) {
    return {found, Health::warning, "to train on GPUs, build with a LibTorch for CUDA"};
  }
  if (gpus < patient.host.ranks) {
    return {fmt::format("{}, for {} ranks", found, patient.host.ranks), Health::fault,
            "give it fewer slots, or check its driver and CUDA_VISIBLE_DEVICES"};
  }
  if (value(patient, "NCCL") == no_version) {
    return {found, Health::fault, "install NCCL, or add libnccl.so.2's folder to LD_LIBRARY_PATH"};
  }
  if (value(patient, fact::nvrtc) == no_version) {
    return {found, Health::warning,
            "NVRTC cannot compile, so attention does without cuDNN: install PyTorch's wheel whole"};
  }
  return {found};
}

// UCX manages without it, so for a job on the CPU it is no fault.
Finding check_shm(const Patient& patient) {
  const std::int64_t mebibytes = number(patient, fact::shm_free_bytes) >> 20;
  if (mebibytes >= 1024) return {fmt::format("{} GiB free", mebibytes >> 10)};
  return {fmt::format("{} MiB free", mebibytes), Health::warning,
          "NCCL and PyTorch's data loaders may need more, as from `docker run --shm-size=2g`"};
}

Finding check_locked_memory(const Patient& patient) {
  if (!patient.facts.contains(fact::lockable_bytes)) return {"unlimited"};
  return {fmt::format("at most {} KiB", number(patient, fact::lockable_bytes) >> 10),
          Health::warning,
          "RDMA needs `ulimit -l unlimited`, as from `docker run --ulimit memlock=-1`"};
}

Finding check_sharing(const Patient& patient, const Folders& folders) {
  const std::string seen = value(patient, fact::shared_folder);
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

void diagnose_hosts(FindingTable& table, const Patients& patients, const Folders& folders) {
  Patients seen;
  for (const Patient& patient : patients) {
    check_access(table, patient);
    if (patient.failure.empty()) seen.push_back(patient);
  }
  const bool any_has_gpus =
      std::ranges::any_of(seen, [](const Patient& some) { return number(some, fact::gpus) > 0; });
  for (Component component : components) {
    // A rank on the CPU never loads it.
    if (component.name == std::string_view("NCCL") && !any_has_gpus)
      component.odd = Health::warning;
    check_version(table, seen, component);
  }
  for (const Patient& patient : seen) {
    const std::string& name = patient.host.name;
    table.add("GPUs", name, check_gpus(patient, any_has_gpus));
    if (any_has_gpus) table.add("locked memory", name, check_locked_memory(patient));
    table.add("/dev/shm", name, check_shm(patient));
    table.add("working folder", name,
              value(patient, fact::working_folder) == "yes"
                  ? Finding{folders.working}
                  : Finding{folders.working + " is missing", Health::fault,
                            "create it there, or launch from a folder that every host has"});
    table.add("shared folder", name, check_sharing(patient, folders));
  }
}

std::vector<Host> fit_to_link(const Patients& patients) {
  const std::string stretto = usual_version(patients, "Stretto");
  const std::string ucx = usual_version(patients, "UCX");
  std::vector<Host> hosts;
  for (const Patient& patient : patients) {
    if (patient.failure.empty() && value(patient, "Stretto") == stretto &&
        value(patient, "UCX") == ucx) {
      hosts.push_back(patient.host);
    }
  }
  return hosts;
}

void diagnose_links(FindingTable& table, const Patients& ring, const std::string& failure) {
  const bool is_one_host = ring.front().host.name == ring.back().host.name;
  const auto hosts = std::span(ring).first(is_one_host ? 1 : ring.size());
  bool is_explained = failure.empty();
  for (const Patient& patient : hosts) {
    if (!patient.facts.contains(fact::interface)) continue;
    std::string interface = value(patient, fact::interface);
    if (interface.empty()) interface = is_one_host ? "none is needed" : "left to UCX";
    table.add("interface", patient.host.name, {interface});
  }
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    const Patient& patient = ring[rank];
    const std::string& name = patient.host.name;
    const std::string& next = ring[(rank + 1) % ring.size()].host.name;
    if (patient.facts.contains(fact::link_error)) {
      is_explained = true;
      table.add("link", name,
                {fmt::format("to {}: {}", next, value(patient, fact::link_error)), Health::fault,
                 "let the hosts reach each other on any port, or on those in UCX_TCP_PORT_RANGE; "
                 "--address picks another network"});
    } else if (patient.facts.contains(fact::latency)) {
      table.add("transport", name, {value(patient, fact::transport)});
      table.add("link", name,
                {fmt::format("to {}: {} one way, {}", next, value(patient, fact::latency),
                             value(patient, fact::bandwidth))});
    }
  }
  if (is_explained) return;
  for (const Patient& patient : hosts) {
    table.add("link", patient.host.name,
              {"not measured: " + failure, Health::fault,
               "check the UCX_* variables and the firewalls between the hosts"});
  }
}

}  // namespace stretto::detail
