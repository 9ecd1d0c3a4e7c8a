// The flags of `stretto plan`. Those that `stretto train` has too are declared by its own code.
#pragma once

#include <optional>

#include "apps/cli/launch_flags.hpp"
#include "apps/settings/settings.hpp"

namespace stretto::detail::inline apps {

struct PlanFlags {
  LaunchFlags launch;
  TrainSettings training;
  /// Each is within its flag's range, and whole unless it is a size or a speed.
  std::optional<double> ranks;
  std::optional<double> ranks_per_host;
  std::optional<double> memory_bytes;
  std::optional<double> flops;
  std::optional<double> host_bytes;
  std::optional<double> network_bytes;
  std::optional<double> parameters;
  std::optional<double> gradient_bytes;
  std::optional<double> top;
  bool no_recompute = false;
  bool no_sequence_parallel = false;
  bool timeline = false;
  bool json = false;
};

/// `flags` must outlive the parse.
void add_plan_flags(CLI::App& command, PlanFlags& flags);

}  // namespace stretto::detail::inline apps
