#include "stretto/actors/diagnosis/outages.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "stretto/actors/diagnosis/flight_record_server.hpp"
#include "stretto/actors/diagnosis/stall_analysis.hpp"
#include "stretto/actors/heartbeat.hpp"
#include "stretto/transports/collectives/describe_ranks.hpp"

namespace stretto::detail::inline actors {

// One beat passes before it is noticed, and one while the detector waits for further reports.
Duration silence_to_report(Duration heartbeat_timeout) {
  return heartbeat_timeout - (3 * beat_interval(heartbeat_timeout));
}

// A rank that has failed says nothing of its links, which is no failure of this actor.
Future<bool> LinkWitness::handle(Testify question) try {
  co_return co_await ask_(question);
} catch (const std::exception&) {
  co_return false;
}

// The probe runs on another thread, since the driver may block. A healthy one does while it pins
// much memory, so that time is left to the stall timeout.
Future<> GpuWatcher::watch() {
  const auto detector = find<OutageDetector>(control::coordinator_node, outage_detector_name);
  const Duration interval = beat_interval(heartbeat_timeout_);
  Future<bool> answer = make_ready_future(true);
  for (Duration silence{};;) {
    co_await sleep(interval);
    if (answer.error()) co_return fail_(answer.error());
    if (!answer.ready()) continue;
    silence = answer.get() ? Duration{} : silence + interval;
    answer = offload(probe_);
    if (silence + interval >= silence_to_report(heartbeat_timeout_))
      detector.send(Silence{.length = silence + interval});
  }
}

Future<> OutageDetector::handle(Silence silence) {
  const std::optional<Rank> rank = rank_map_.rank_at(sender());
  if (!rank) co_return;
  const Rank first_node = rank_map_.first_node();
  if (!silence.peer && gpu_verdict_.ready()) gpu_verdict_ = may_blame_gpus();
  const Future<bool> verdict =
      silence.peer ? is_path_broken(*silence.peer, *rank, silence.length) : gpu_verdict_;
  if (!co_await verdict || first_node != rank_map_.first_node()) co_return;
  if (!findings_ || findings_->first_node != first_node) {
    findings_ = {.first_node = first_node,
                 .silence = silence.length,
                 .conclusion = after(beat_interval(heartbeat_timeout_), [this] { conclude(); })};
  }
  Findings& findings = findings_.value();
  if (silence.peer) {
    findings.paths.insert(std::minmax(*rank, *silence.peer));
  } else {
    findings.gpus.insert(*rank);
  }
}

Future<bool> OutageDetector::is_path_broken(Rank from, Rank to, Duration silence) {
  const Rank node = rank_map_.node_of_rank(from);
  if (!asked_.emplace(node, to).second) co_return false;
  bool is_broken = false;
  try {
    is_broken = co_await find<LinkWitness>(node, LinkWitness::name)
                    .request(LinkWitness::Testify{to, silence}, control::while_job_lasts);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the loss of a rank explains more.
  }
  asked_.erase({node, to});
  co_return is_broken;
}

Future<bool> OutageDetector::may_blame_gpus() {
  std::vector<Future<FlightRecord>> answers;
  answers.reserve(rank_map_.size());
  for (Rank rank = 0; rank < rank_map_.size(); ++rank) {
    answers.push_back(
        find<FlightRecordServer>(rank_map_.node_of_rank(rank), FlightRecordServer::name)
            .request(FlightRecordServer::GetFlightRecord{}, heartbeat_timeout_));
  }
  FlightRecords records;
  try {
    for (Rank rank = 0; rank < std::ssize(answers); ++rank) records[rank] = co_await answers[rank];
  } catch (const Error&) {
    co_return false;
  }
  co_return !StallAnalysis(std::move(records)).awaits_a_program();
}

// The host with the most broken paths is the likeliest cause, and among equals the last.
Outage OutageDetector::of_paths(const Findings& findings) const {
  std::map<int, std::set<int>> cut_off_from;
  for (const auto& [one, other] : findings.paths) {
    if (rank_map_.host_of(one) == rank_map_.host_of(other)) continue;
    cut_off_from[rank_map_.host_of(one)].insert(rank_map_.host_of(other));
    cut_off_from[rank_map_.host_of(other)].insert(rank_map_.host_of(one));
  }
  const auto weight = [&](Rank rank) {
    const auto found = cut_off_from.find(rank_map_.host_of(rank));
    return std::pair(found == cut_off_from.end() ? 0 : found->second.size(), rank);
  };
  const auto [one, other] = std::ranges::max(findings.paths, {}, [&](const auto& path) {
    return std::max(weight(path.first), weight(path.second));
  });
  Outage outage{.report =
                    fmt::format("the data path between {} and {} has carried nothing for {:.3g} "
                                "s, though both ranks are alive",
                                rank_map_.describe(one), rank_map_.describe(other),
                                to_seconds(findings.silence))};
  if (findings.paths.size() > 1)
    outage.report += fmt::format(" ({} paths in all)", findings.paths.size());
  if (rank_map_.host_of(one) != rank_map_.host_of(other)) {
    outage.suspects = {one, other};
    std::ranges::sort(outage.suspects, std::greater{}, weight);
  }
  return outage;
}

// One GPU that stops can hold up others, and then none can be told from the rest.
Outage OutageDetector::of_gpus(const Findings& findings) const {
  const std::vector ranks(findings.gpus.begin(), findings.gpus.end());
  const bool is_one = ranks.size() == 1;
  return {.kind = Outage::Kind::stopped_gpu,
          .report = fmt::format("the GPU{} of {} ha{} not answered for {:.3g} s", is_one ? "" : "s",
                                is_one ? rank_map_.describe(ranks.front()) : describe_ranks(ranks),
                                is_one ? "s" : "ve", to_seconds(findings.silence)),
          .suspects = is_one ? ranks : std::vector<Rank>{}};
}

void OutageDetector::conclude() {
  const Findings findings = std::exchange(findings_, std::nullopt).value();
  if (findings.first_node != rank_map_.first_node()) return;
  report_(findings.paths.empty() ? of_gpus(findings) : of_paths(findings));
}

}  // namespace stretto::detail::inline actors
