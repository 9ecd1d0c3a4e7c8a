#include "stretto/actors/diagnosis/stall_analysis.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/transports/collectives/describe_ranks.hpp"

namespace stretto::detail::inline actors {
namespace {

constexpr std::size_t max_clauses = 3;

bool has_reached(const FlightRecords& records, Rank rank, const FlightRecord::OpenCall& call) {
  const auto record = records.find(rank);
  if (record == records.end()) return false;
  const auto made = record->second.made.find(call.sequence);
  return made != record->second.made.end() && made->second > call.number;
}

std::vector<Rank> absent_from(const FlightRecord::OpenCall& call, const FlightRecords& records) {
  std::vector<Rank> absent;
  for (const RankRun& run : call.members) {
    for (int index = 0; index < run.count; ++index) {
      const Rank member = run.first + (index * run.stride);
      if (!has_reached(records, member, call)) absent.push_back(member);
    }
  }
  return absent;
}

std::string who_waits(const std::vector<Rank>& ranks) {
  return describe_ranks(ranks) + (ranks.size() == 1 ? " waits" : " wait");
}

}  // namespace

StallAnalysis::StallAnalysis(FlightRecords records) : records_(std::move(records)) {
  for (const auto& [rank, record] : records_) {
    for (const FlightRecord::OpenCall& open : record.open) {
      UnfinishedCall& call = calls_[{open.sequence, open.number}];
      if (call.present.empty()) {
        call = {
            .what = open.what, .is_logged = open.is_logged, .absent = absent_from(open, records_)};
      }
      call.present.push_back(rank);
    }
  }
  const auto weight = [](const UnfinishedCall& call) {
    return std::pair(call.is_logged, call.present.size());
  };
  for (const auto& [place, call] : calls_) {
    for (const Rank rank : call.absent) {
      const UnfinishedCall*& best = awaited_[rank];
      if (best == nullptr || weight(call) > weight(*best)) best = &call;
    }
  }
}

// An open call counts for less than a thread that waits, since a rank that computes also has
// prefetches and receives under way.
int StallAnalysis::blocked_score_of(Rank rank) const {
  const auto found = records_.find(rank);
  if (found == records_.end()) return -1;
  const FlightRecord& record = found->second;
  const bool is_held = std::ranges::any_of(record.open, [this](const auto& open) {
    return !calls_.at({open.sequence, open.number}).absent.empty();
  });
  return (record.is_waiting ? 2 : 0) + (is_held ? 1 : 0);
}

std::string StallAnalysis::laggards(const RankMap& rank_map) const {
  if (awaited_.empty()) return "";
  std::map<int, std::vector<Rank>> by_score;
  for (const auto& [rank, call] : awaited_) by_score[blocked_score_of(rank)].push_back(rank);

  std::vector<const UnfinishedCall*> calls;
  std::map<const UnfinishedCall*, std::vector<Rank>> absent;
  for (const Rank rank : by_score.begin()->second) {
    const UnfinishedCall* call = awaited_.at(rank);
    if (absent[call].empty() && calls.size() < max_clauses) calls.push_back(call);
    absent[call].push_back(rank);
  }
  std::vector<std::string> clauses;
  clauses.reserve(calls.size());
  for (const UnfinishedCall* call : calls)
    clauses.push_back(describe(*call, absent[call], rank_map));
  return fmt::to_string(fmt::join(clauses, "; "));
}

std::string StallAnalysis::describe(const UnfinishedCall& call, const std::vector<Rank>& absent,
                                    const RankMap& rank_map) const {
  const bool is_one = absent.size() == 1;
  const std::string who = is_one ? rank_map.describe(absent.front()) : describe_ranks(absent);
  const auto record = records_.find(absent.front());
  if (record == records_.end()) {
    return fmt::format("{} did not answer, and {} in {}", who, who_waits(call.present), call.what);
  }
  std::string text = fmt::format("{} {} not reached {}, where {}", who, is_one ? "has" : "have",
                                 call.what, who_waits(call.present));
  if (is_one && !record->second.last.empty()) text += "; it last called " + record->second.last;
  return text;
}

bool StallAnalysis::awaits_a_program() const {
  return std::ranges::any_of(awaited_, [this](const auto& each) {
    const auto record = records_.find(each.first);
    return record == records_.end() || record->second.open.empty();
  });
}

std::string StallAnalysis::waiting_for(Rank rank) const {
  const auto found = awaited_.find(rank);
  if (found == awaited_.end()) return "";
  return fmt::format("{} for it in {}", who_waits(found->second->present), found->second->what);
}

}  // namespace stretto::detail::inline actors
