#include "apps/train/summaries.hpp"

#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "apps/plan/report.hpp"
#include "apps/train/defaults.hpp"

namespace stretto::detail::inline apps {
namespace {

/// What kind of link a UCX transport of this name is.
std::string_view kind_of(std::string_view name) {
  const std::set<std::string_view> shared{"cma", "knem", "posix", "sysv", "xpmem"};
  if (shared.contains(name)) return "shared memory";
  if (name == "tcp") return "TCP";
  return name.starts_with("rc_") || name.starts_with("dc_") || name.starts_with("ud_") ? "RDMA"
                                                                                       : name;
}

}  // namespace

std::string transport_line(const std::vector<RankFacts>& ranks, bool on_gpus) {
  std::set<int> hosts;
  std::set<int> threads;
  std::set<std::string_view> kinds;
  for (const RankFacts& rank : ranks) {
    hosts.insert(rank.host);
    threads.insert(rank.threads);
    for (const std::string& name : rank.transports) kinds.insert(kind_of(name));
  }
  const std::string description =
      fmt::format("{}UCX over {}", on_gpus ? "NCCL, and " : "", fmt::join(kinds, " and "));
  return fmt::format("transport: {}; {} host{}, {} compute thread{} a rank",
                     ranks.size() == 1 ? "none" : description, hosts.size(),
                     hosts.size() == 1 ? "" : "s", fmt::join(threads, " or "),
                     *threads.rbegin() == 1 ? "" : "s");
}

std::optional<std::string> memory_line(const TrainSettings& settings, const ModelOutline& model,
                                       int ranks, bool on_gpus) {
  const std::optional<Memory> memory = planned_memory(settings, model, ranks, on_gpus);
  if (!memory) return std::nullopt;
  return fmt::format("memory: about {} a rank, of which\n  {}", amount(memory->peak_bytes),
                     parts_text(memory->parts));
}

}  // namespace stretto::detail::inline apps
