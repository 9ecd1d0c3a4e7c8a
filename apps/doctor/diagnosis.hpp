// Judges what the probes have found, and knows the remedies. It touches no host.
#pragma once

#include <string>
#include <vector>

#include "apps/doctor/facts.hpp"
#include "apps/doctor/findings.hpp"
#include "stretto/launch/job.hpp"

namespace stretto::detail::inline apps {

struct ProbedHost {
  Host host;
  Facts facts;
  /// Why the probe did not run there. Empty if it did.
  std::string failure;
};

struct Folders {
  std::string working;
  std::string shared;
  /// The user has named the folder with --folder, so it is a fault if it is not shared.
  bool must_be_shared = false;
};

void diagnose_hosts(FindingTable& table, const std::vector<ProbedHost>& probed_hosts,
                    const Folders& folders);

/// The hosts that answered, without any whose builds would keep them from joining the others.
std::vector<Host> fit_to_link(const std::vector<ProbedHost>& probed_hosts);

/// `ring` has an entry for each rank of the job that measured the links, and `failure` is why that
/// job failed, or empty.
void diagnose_links(FindingTable& table, const std::vector<ProbedHost>& ring,
                    const std::string& failure);

}  // namespace stretto::detail::inline apps
