// Named numbers, summed over the ranks in one call.
//
//   auto totals = stretto::sum_metrics(world, {{"right", right}, {"seen", seen}});
//   double accuracy = totals["right"] / totals["seen"];
#pragma once

#include <map>
#include <string>

#include "stretto/tensors/world.hpp"

namespace stretto {

using Metrics = std::map<std::string, double>;

class [[nodiscard]] PendingMetrics {
 public:
  /// Returns the sums, or throws the job's failure.
  Metrics wait();

 private:
  friend PendingMetrics sum_metrics_async(const World& world, Metrics own);
  PendingMetrics(Metrics metrics, Pending sums)
      : metrics_(std::move(metrics)), sums_(std::move(sums)) {}

  Metrics metrics_;
  Pending sums_;
};

/// A collective: every rank gives the same names, and gets the same bits. Ranks whose names differ
/// get an error that shows both lists.
Metrics sum_metrics(const World& world, Metrics own);
PendingMetrics sum_metrics_async(const World& world, Metrics own);

}  // namespace stretto
