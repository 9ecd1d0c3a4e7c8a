#include "stretto/launch/hosts/selection.hpp"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

#include "stretto/launch/hosts/host_names.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline launch {
namespace {

using SlotsByHost = std::map<std::string, std::set<int>>;

std::set<int> parse_slots(std::string_view suffix, const Host& host) {
  std::set<int> slots;
  if (suffix.empty()) {
    for (int slot = 0; slot < host.ranks; ++slot) slots.insert(slot);
    return slots;
  }
  for (const std::string_view text : split_list(suffix.substr(1), ',')) {
    const std::string what = fmt::format("slot {:?} of {}", text, host.name);
    slots.insert(parse_number(text, 0, host.ranks - 1, what));
  }
  return slots;
}

SlotsByHost parse_selection(const std::vector<Host>& offered, std::string_view text,
                            std::string_view flag) try {
  SlotsByHost named;
  if (text.empty()) return named;
  for (const std::string_view part : split_list(text, '@')) {
    const auto [pattern, suffix] = split_suffix(part);
    for (const std::string& name : expand_names(pattern)) {
      const auto host = std::ranges::find(offered, name, &Host::name);
      if (host == offered.end()) throw UsageError(name + " is not among the hosts");
      named[name].merge(parse_slots(suffix, *host));
    }
  }
  return named;
} catch (const UsageError& error) {
  throw UsageError(fmt::format("{} {:?}: {}", flag, text, error.what()));
}

}  // namespace

std::vector<Host> select_slots(const std::vector<Host>& offered, std::string_view include,
                               std::string_view exclude) {
  SlotsByHost included = parse_selection(offered, include, "--include");
  SlotsByHost excluded = parse_selection(offered, exclude, "--exclude");
  std::vector<Host> chosen;
  for (Host host : offered) {
    std::set<int> slots = include.empty() ? parse_slots("", host) : included[host.name];
    for (const int slot : excluded[host.name]) slots.erase(slot);
    if (slots.empty()) continue;
    if (std::ssize(slots) < host.ranks) host.slots.assign(slots.begin(), slots.end());
    host.ranks = static_cast<int>(slots.size());
    chosen.push_back(std::move(host));
  }
  if (chosen.empty()) throw UsageError(fmt::format("--exclude {:?} leaves no slot", exclude));
  return chosen;
}

std::vector<Host> fill_hosts(const std::vector<Host>& offered, int ranks) {
  if (const int slots = count_ranks(offered); ranks > slots) {
    throw UsageError(fmt::format("-n is {}, and the hosts have only {} slot{}", ranks, slots,
                                 slots == 1 ? "" : "s"));
  }
  std::vector<Host> filled;
  for (auto next = offered.begin(); ranks > 0; ++next) {
    Host& host = filled.emplace_back(*next);
    host.ranks = std::min(host.ranks, ranks);
    if (!host.slots.empty()) host.slots.resize(host.ranks);
    ranks -= host.ranks;
  }
  return filled;
}

}  // namespace stretto::detail::inline launch
