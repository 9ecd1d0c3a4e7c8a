#include "stretto/actors/diagnosis/straggler_detector.hpp"

#include <fmt/format.h>

namespace stretto::detail::inline actors {
namespace {

// Equal ranks can differ by up to this much just because they share a host.
constexpr double least_ratio = 1.25;
constexpr Duration least_excess = std::chrono::milliseconds(50);

// The lower median, so that of two ranks it is the quicker.
Duration usual_work(const std::map<Rank, WorkTime>& round, std::int64_t microbatches) {
  std::vector<Duration> medians;
  for (const auto& [rank, work_time] : round) {
    if (work_time.microbatches >= microbatches) medians.push_back(work_time.median);
  }
  const auto middle = medians.begin() + ((std::ssize(medians) - 1) / 2);
  std::ranges::nth_element(medians, middle);
  return *middle;
}

}  // namespace

void StragglerDetector::handle(WorkTime work_time) {
  const std::optional<Rank> rank = rank_map_.rank_at(sender());
  if (!rank) return;
  Round& round = rounds_[work_time.peer_group.id];
  if (!round.empty() && round.begin()->second.last_step != work_time.last_step) round.clear();
  round[*rank] = work_time;
  if (std::ssize(round) == work_time.peer_group.size)
    judge(rounds_.extract(work_time.peer_group.id).mapped());
}

void StragglerDetector::judge(const Round& round) {
  std::map<std::int64_t, Duration> usual_by_load;
  for (const auto& [rank, work_time] : round) {
    const auto [known, is_new] = usual_by_load.try_emplace(work_time.microbatches);
    Duration& usual = known->second;
    if (is_new) usual = usual_work(round, work_time.microbatches);
    if (work_time.quickest < usual * least_ratio || work_time.quickest < usual + least_excess)
      continue;
    const std::string who = rank_map_.describe(rank);
    if (!named_.insert(who).second) continue;
    printer_.send(Printer::Notice{fmt::format(
        "warning: {} is slow, and the others wait for it: in each of steps {} to {} its own work "
        "took {:.3g} s or more, where its peers' took {:.3g} s",
        who, work_time.last_step - WorkTime::steps + 1, work_time.last_step,
        to_seconds(work_time.quickest), to_seconds(usual))});
  }
}

}  // namespace stretto::detail::inline actors
