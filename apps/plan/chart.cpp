#include "apps/plan/chart.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "apps/plan/schedule_stats.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr std::int64_t most_drawn = 64;
constexpr std::size_t line_columns = 90;

int ranks_of(const Chart& chart) { return static_cast<int>(chart.order.by_rank.size()); }

std::vector<std::string> draw_rows(const Chart& chart) {
  const int ranks = ranks_of(chart);
  const int chunks = chart.order.stages / ranks;
  // An average stage's forward pass has room for its label.
  const double columns = (chart.drawn > 10 ? 3 : 2) * chunks;
  const auto column_at = [&](double time) {
    return static_cast<std::size_t>(std::lround(time * columns));
  };
  std::vector rows(ranks, std::string(column_at(chart.times.length), '.'));
  for (const auto& [task, interval] : chart.times.tasks) {
    const char* letters = task.stage / ranks % 2 == 0 ? "FBW" : "fbw";
    std::string bar = fmt::format("{}{}", letters[static_cast<int>(task.pass)], task.microbatch);
    bar.resize(column_at(interval.end) - column_at(interval.begin), '-');
    rows[chart.order.rank_of(task.stage)].replace(column_at(interval.begin), bar.size(), bar);
  }
  return rows;
}

}  // namespace

Chart chart_of(const PlanRequest& request, const CandidateLayout& candidate) {
  const PipelineOptions& pipeline = candidate.layout.pipeline;
  Chart chart{.rounds = candidate.rounds(request.global_batch)};
  chart.drawn = std::min(chart.rounds, most_drawn);
  chart.order = order_tasks(pipeline, chart.drawn, /*trains=*/true);
  chart.times =
      time_tasks(chart.order, ScheduleSimulator(request, pipeline).costs(candidate.recompute));
  return chart;
}

std::string chart_text(const Chart& chart) {
  const std::vector<std::string> rows = draw_rows(chart);
  std::string text;
  for (std::size_t column = 0; column < rows.front().size(); column += line_columns) {
    for (std::size_t rank = 0; rank < rows.size(); ++rank) {
      text += fmt::format("rank {:<3} {}\n", rank, rows[rank].substr(column, line_columns));
    }
    text += '\n';
  }
  text += fmt::format(
      "F is forward, B backward{} and a dot idle.{}\n",
      chart.order.splits_backward ? ", W the weights' gradients," : "",
      chart.order.stages > ranks_of(chart) ? " A rank's chunks take turns in case." : "");
  if (chart.drawn < chart.rounds) {
    text += fmt::format("Only {} of the {} microbatches are drawn.\n", chart.drawn, chart.rounds);
  }
  return text + fmt::format("This takes as long as {:.4g} forward passes of a rank.\n",
                            chart.times.length);
}

Json chart_json(const Chart& chart) {
  constexpr std::array passes{"forward", "backward", "weights"};
  Json tasks = Json::array();
  for (const Task& task : chart.order.by_rank | std::views::join) {
    const auto [begin, end] = chart.times.tasks.at(task);
    tasks.push_back({{"rank", chart.order.rank_of(task.stage)},
                     {"stage", task.stage},
                     {"microbatch", task.microbatch},
                     {"pass", passes[static_cast<int>(task.pass)]},
                     {"begin", begin},
                     {"end", end}});
  }
  return {
      {"microbatches", chart.drawn}, {"length", chart.times.length}, {"tasks", std::move(tasks)}};
}

}  // namespace stretto::detail::inline apps
