#include "stretto/strategies/mesh/partition.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include <fmt/ranges.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline strategies {
namespace {

std::vector<int> balance(const std::vector<double>& costs, std::size_t stages) {
  struct Best {
    // The greatest cost of a stage, then the sum of the squares, which evens out the others.
    std::pair<double, double> score{INFINITY, INFINITY};
    int last_size = 0;
  };
  // best[s][n] puts the first n blocks in s stages.
  std::vector best(stages + 1, std::vector<Best>(costs.size() + 1));
  best[0][0].score = {0, 0};
  for (std::size_t stage = 1; stage <= stages; ++stage) {
    for (std::size_t end = stage; end <= costs.size(); ++end) {
      double cost = 0;
      for (std::size_t size = 1; size <= end; ++size) {
        cost += costs[end - size];
        const auto [greatest, squares] = best[stage - 1][end - size].score;
        const std::pair score{std::max(greatest, cost), squares + (cost * cost)};
        if (score < best[stage][end].score) best[stage][end] = {score, static_cast<int>(size)};
      }
    }
  }
  std::vector<int> sizes(stages);
  for (std::size_t stage = stages, end = costs.size(); stage > 0; --stage) {
    end -= sizes[stage - 1] = best[stage][end].last_size;
  }
  return sizes;
}

}  // namespace

int count_data_ranks(int ranks, int pipeline, int tensor) {
  if (pipeline < 1 || tensor < 1 || ranks % pipeline != 0 || ranks / pipeline % tensor != 0) {
    throw UsageError(fmt::format("{} pipeline ranks times {} tensor ranks do not divide {} ranks",
                                 pipeline, tensor, ranks));
  }
  return ranks / pipeline / tensor;
}

std::vector<Rank> arrange(const std::vector<int>& hosts, int tensor) {
  std::map<int, std::vector<Rank>> filling;
  std::vector<std::vector<Rank>> groups;
  auto join = [&](std::vector<Rank>& group, Rank rank) {
    group.push_back(rank);
    if (std::ssize(group) == tensor) groups.push_back(std::exchange(group, {}));
  };
  for (Rank rank = 0; rank < std::ssize(hosts); ++rank) join(filling[hosts[rank]], rank);
  std::vector<Rank> spare;
  for (const auto& [host, ranks] : filling) spare.insert(spare.end(), ranks.begin(), ranks.end());
  std::ranges::sort(spare);
  std::vector<Rank> mixed;
  for (const Rank rank : spare) join(mixed, rank);

  std::ranges::sort(groups);
  std::vector<Rank> order;
  for (const auto& group : groups) order.insert(order.end(), group.begin(), group.end());
  return order;
}

int count_stages(const PipelineOptions& pipeline) {
  if (pipeline.ranks == 1 || pipeline.schedule != PipelineSchedule::interleaved) {
    return pipeline.ranks;
  }
  constexpr int most_chunks = 1024;
  if (pipeline.chunks < 1 || pipeline.chunks > most_chunks) {
    throw UsageError(fmt::format("an interleaved pipeline has 1 to {} chunks a rank, not {}",
                                 most_chunks, pipeline.chunks));
  }
  return pipeline.ranks * pipeline.chunks;
}

std::vector<int> split_into_stages(const std::vector<double>& costs,
                                   const PipelineOptions& pipeline) {
  const int stages = count_stages(pipeline);
  if (stages > std::ssize(costs)) {
    throw UsageError(
        fmt::format("{} stages need a block each, and the model has {}", stages, costs.size()));
  }
  const std::vector<int>& given = pipeline.blocks_per_stage;
  if (given.empty()) {
    if (!std::ranges::all_of(costs, [](double cost) { return cost >= 0 && cost < 1e100; })) {
      throw UsageError("a block's cost must be a finite number, 0 or more");
    }
    return stages == 1 ? std::vector{static_cast<int>(costs.size())} : balance(costs, stages);
  }
  if (std::ssize(given) != stages || std::ranges::min(given) < 1 ||
      std::accumulate(given.begin(), given.end(), std::int64_t{0}) != std::ssize(costs)) {
    throw UsageError(
        fmt::format("the stages have {} blocks: give {} numbers, each 1 or more, that add up to {}",
                    given, stages, costs.size()));
  }
  return given;
}

}  // namespace stretto::detail::inline strategies
