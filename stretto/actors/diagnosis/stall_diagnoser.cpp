#include "stretto/actors/diagnosis/stall_diagnoser.hpp"

#include <fmt/format.h>

#include "stretto/actors/diagnosis/flight_record_server.hpp"
#include "stretto/actors/diagnosis/stall_analysis.hpp"

namespace stretto::detail::inline actors {

Future<std::string> StallDiagnoser::handle(Diagnose query) {
  std::map<Rank, Future<FlightRecord>> answers;
  for (const Rank rank : query.responsive_ranks) {
    const auto flight_record_server =
        find<FlightRecordServer>(query.rank_map.node_of_rank(rank), FlightRecordServer::name);
    answers.emplace(rank,
                    flight_record_server.request(FlightRecordServer::GetFlightRecord{}, patience));
  }
  FlightRecords records;
  for (const auto& [rank, answer] : answers) {
    try {
      records.emplace(rank, co_await answer);
    } catch (const Error&) {
      continue;  // The analysis shows that it has not answered.
    }
  }

  const StallAnalysis analysis(std::move(records));
  if (query.silent) {
    const std::string waiting = analysis.waiting_for(*query.silent);
    co_return waiting.empty() ? query.report : query.report + "; " + waiting;
  }
  if (const std::string laggards = analysis.laggards(query.rank_map); !laggards.empty()) {
    co_return fmt::format("the job has stalled for {:g} s: {}; see {}",
                          to_seconds(query.own_timeout.value_or(stall_timeout_)), laggards,
                          query.own_timeout ? "the timeout of the call" : "--stall-timeout");
  }
  if (!analysis.has_open_calls()) co_return query.report;
  co_return query.report +
      "; every rank has reached it, so the network between them or a rank's actors are stuck";
}

}  // namespace stretto::detail::inline actors
