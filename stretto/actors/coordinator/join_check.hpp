// The profiles of the ranks that have joined: whether they can work together, and which of them
// share a host. The work is linear in the number of ranks.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "stretto/launch/rank_info.hpp"

namespace stretto::detail::inline actors {

/// The hosts that have each version of one thing.
using Holders = std::map<std::string, std::vector<std::string>>;

/// As in "1.21.0 on c; 1.22.0 on a, b, d and 5 more".
std::string describe(const Holders& holders);

class JoinCheck {
 public:
  void add(Rank rank, Profile profile) { profiles_[rank] = std::move(profile); }

  /// Why the job must not start. This and the calls below need every rank.
  std::optional<std::string> incompatibility() const;
  /// For a job whose hosts only its ranks know. Hosts are numbered by their first rank.
  std::vector<RankPosition> positions() const;
  /// The coordinator's address as other hosts know it. Nothing if there is no other host.
  std::optional<std::string> outside_address() const;

  auto wire_fields() {
    auto& [profiles] = *this;
    return std::tie(profiles);
  }

 private:
  std::map<Rank, Profile> profiles_;
};

}  // namespace stretto::detail::inline actors
