#include "stretto/actors/coordinator/join_check.hpp"

#include <set>
#include <span>

#include <fmt/ranges.h>

namespace stretto::detail::inline actors {
namespace {

constexpr std::size_t hosts_named = 3;

}  // namespace

std::string describe(const Holders& holders) {
  std::vector<std::string> parts;
  for (const auto& [version, listed] : holders) {
    const std::set<std::string> distinct(listed.begin(), listed.end());
    const std::vector<std::string> hosts(distinct.begin(), distinct.end());
    const std::size_t named = std::min(hosts.size(), hosts_named);
    parts.push_back(
        fmt::format("{} on {}", version, fmt::join(std::span(hosts).first(named), ", ")));
    if (named < hosts.size()) parts.back() += fmt::format(" and {} more", hosts.size() - named);
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

std::optional<std::string> JoinCheck::incompatibility() const {
  std::map<std::string, Holders> libraries;
  Holders devices;
  for (const auto& [rank, profile] : profiles_) {
    for (const auto& [name, version] : profile.versions) {
      libraries[name][version].push_back(profile.host);
    }
    devices[profile.uses_gpu ? "a GPU" : "the CPU"].push_back(profile.host);
  }

  std::vector<std::string> differences;
  for (const auto& [name, holders] : libraries) {
    if (holders.size() > 1) differences.push_back(fmt::format("{} ({})", name, describe(holders)));
  }
  if (!differences.empty()) {
    return fmt::format("hosts have different builds of {}: install the same on each",
                       fmt::join(differences, " and "));
  }
  if (devices.size() > 1) {
    return fmt::format(
        "ranks would compute on different devices ({}): choose the CPU, or see `stretto doctor`",
        describe(devices));
  }
  return std::nullopt;
}

std::vector<RankPosition> JoinCheck::positions() const {
  struct Machine {
    int number = 0;
    int ranks = 0;
  };
  std::map<std::uint64_t, Machine> machines;
  std::vector<RankPosition> places;
  for (const auto& [rank, profile] : profiles_) {
    const Machine next{.number = static_cast<int>(machines.size())};
    Machine& machine = machines.try_emplace(profile.machine, next).first->second;
    places.push_back({.rank = rank,
                      .size = static_cast<int>(profiles_.size()),
                      .local_rank = machine.ranks++,
                      .host = machine.number});
  }
  for (RankPosition& place : places) {
    place.local_size = machines.at(profiles_.at(place.rank).machine).ranks;
  }
  return places;
}

std::optional<std::string> JoinCheck::outside_address() const {
  for (const auto& [rank, profile] : profiles_) {
    if (profile.machine != profiles_.at(0).machine) return profile.hub_address;
  }
  return std::nullopt;
}

}  // namespace stretto::detail::inline actors
