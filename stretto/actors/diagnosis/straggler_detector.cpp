#include "stretto/actors/diagnosis/straggler_detector.hpp"

#include <fmt/format.h>

namespace stretto::detail {
namespace {

// Anything less is what sharing a host does to equal ranks.
constexpr double least_ratio = 1.25;
constexpr Duration least_excess = std::chrono::milliseconds(50);

// The lower median, so that of two ranks it is the quicker.
Duration usual_work(const std::map<Rank, Pace>& round, std::int64_t microbatches) {
  std::vector<Duration> medians;
  for (const auto& [rank, pace] : round) {
    if (pace.microbatches >= microbatches) medians.push_back(pace.median);
  }
  const auto middle = medians.begin() + ((std::ssize(medians) - 1) / 2);
  std::ranges::nth_element(medians, middle);
  return *middle;
}

}  // namespace

void PaceWatch::handle(Pace pace) {
  const std::optional<Rank> rank = roster_.rank_at(sender());
  if (!rank) return;
  Round& round = rounds_[pace.cohort.id];
  if (!round.empty() && round.begin()->second.last_step != pace.last_step) round.clear();
  round[*rank] = pace;
  if (std::ssize(round) == pace.cohort.size) judge(rounds_.extract(pace.cohort.id).mapped());
}

void PaceWatch::judge(const Round& round) {
  std::map<std::int64_t, Duration> usual_by_load;
  for (const auto& [rank, pace] : round) {
    const auto [known, is_new] = usual_by_load.try_emplace(pace.microbatches);
    Duration& usual = known->second;
    if (is_new) usual = usual_work(round, pace.microbatches);
    if (pace.quickest < usual * least_ratio || pace.quickest < usual + least_excess) continue;
    const std::string who = roster_.describe(rank);
    if (!named_.insert(who).second) continue;
    printer_.send(Printer::Notice{fmt::format(
        "warning: {} is slow, and the others wait for it: in each of steps {} to {} its own work "
        "took {:.3g} s or more, where its peers' took {:.3g} s",
        who, pace.last_step - Pace::steps + 1, pace.last_step, to_seconds(pace.quickest),
        to_seconds(usual))});
  }
}

}  // namespace stretto::detail
