// The lines with which a run opens, beside those on its model and layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/models/outline.hpp"
#include "apps/settings/settings.hpp"

namespace stretto::detail::inline apps {

/// What a rank knows of its own place.
struct RankFacts {
  int host = 0;
  int threads = 0;
  /// UCX's names for what carries its data to the next rank.
  std::vector<std::string> transports;
};

std::string transport_line(const std::vector<RankFacts>& ranks, bool on_gpus);

/// What `stretto plan` expects of the run, whose microbatch size must be set. Nothing for a
/// pipeline that is too long to plan.
std::optional<std::string> memory_line(const TrainSettings& settings, const ModelOutline& model,
                                       int ranks, bool on_gpus);

}  // namespace stretto::detail::inline apps
