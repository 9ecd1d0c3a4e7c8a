#include "stretto/actors/diagnosis/stall_diagnoser.hpp"

#include <fmt/format.h>

#include "stretto/actors/diagnosis/flight_record_server.hpp"
#include "stretto/actors/diagnosis/stall_analysis.hpp"

namespace stretto::detail {

Future<std::string> Investigator::handle(Inquire inquire) {
  std::map<Rank, Future<FlightRecord>> answers;
  for (const Rank rank : inquire.witnesses) {
    const auto witness = find<Witness>(inquire.roster.node_of_rank(rank), Witness::name);
    answers.emplace(rank, witness.request(Witness::Testify{}, patience));
  }
  FlightRecords records;
  for (const auto& [rank, answer] : answers) {
    try {
      records.emplace(rank, co_await answer);
    } catch (const Error&) {
      continue;  // The scene shows that it has not answered.
    }
  }

  const Scene scene(std::move(records));
  if (inquire.silent) {
    const std::string waiting = scene.waiting_for(*inquire.silent);
    co_return waiting.empty() ? inquire.report : inquire.report + "; " + waiting;
  }
  if (const std::string laggards = scene.laggards(inquire.roster); !laggards.empty()) {
    co_return fmt::format("the job has stalled for {:g} s: {}; see --stall-timeout",
                          to_seconds(stall_timeout_), laggards);
  }
  if (!scene.has_open_calls()) co_return inquire.report;
  co_return inquire.report +
      "; every rank has reached it, so the network between them or a rank's actors are stuck";
}

}  // namespace stretto::detail
