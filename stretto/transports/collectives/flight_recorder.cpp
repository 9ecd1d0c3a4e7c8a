#include "stretto/transports/flight_recorder.hpp"

namespace stretto::detail::inline transports {
namespace {

std::vector<RankRun> runs_of(const std::vector<Rank>& members) {
  std::vector<RankRun> runs;
  for (const Rank member : members) {
    if (!runs.empty()) {
      RankRun& run = runs.back();
      if (run.count == 1) run.stride = member - run.first;
      if (member == run.first + (run.stride * run.count)) {
        ++run.count;
        continue;
      }
    }
    runs.push_back({member});
  }
  return runs;
}

}  // namespace

void FlightRecorder::begin(std::uint64_t sequence, const std::vector<Rank>& members, bool is_logged,
                           const std::string& value) {
  const std::scoped_lock lock(mutex_);
  Sequence& calls = sequences_[sequence];
  if (calls.made++ == 0) {
    calls.members = runs_of(members);
    calls.is_logged = is_logged;
  }
  calls.open.push_back(value);
  if (is_logged) last_ = value;
}

void FlightRecorder::end(std::uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  sequences_.at(sequence).open.pop_front();
}

FlightRecord FlightRecorder::read() const {
  const std::scoped_lock lock(mutex_);
  FlightRecord record{.last = last_.empty() ? "" : describe_(last_), .is_waiting = is_waiting_};
  for (const auto& [sequence, calls] : sequences_) {
    record.made[sequence] = calls.made;
    if (calls.open.empty()) continue;
    record.open.push_back({sequence, calls.made - calls.open.size(), describe_(calls.open.front()),
                           calls.members, calls.is_logged});
  }
  return record;
}

}  // namespace stretto::detail::inline transports
