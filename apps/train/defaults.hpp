// The settings that suit the device, where the user has left them open: the precision and the size
// of a microbatch. It needs no LibTorch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/plan/memory.hpp"
#include "apps/settings/settings.hpp"

namespace stretto::detail::inline apps {

/// What all ranks' GPUs have to offer.
struct Gpus {
  /// The name of a GPU that lacks bf16, if any does.
  std::string name;
  bool has_bf16 = false;
  /// The least that any rank has.
  double free_bytes = 0;
};

/// What a run that is to be resumed has stored.
struct StoredChoices {
  Precision precision = Precision::fp32;
  bool tf32 = false;
  std::int64_t micro_batch = 1;
};

/// Fills in `precision`, `tf32` and `micro_batch`. A flag wins over what is stored, and that over
/// the device. Returns a line on each choice, with its reason.
std::vector<std::string> choose_defaults(TrainSettings& settings, const ModelOutline& model,
                                         int ranks, const std::optional<Gpus>& gpus,
                                         const std::optional<StoredChoices>& stored = {},
                                         int most_ranks = 0);

/// Throws a UsageError if no run of these settings could fit in their `memory`. One that is near
/// to fitting is left to the engine, which measures.
void check_budget(TrainSettings settings, const ModelOutline& model, int ranks, bool on_gpus);

/// What `stretto plan` expects of a run whose defaults are chosen, before automatic sharding has
/// spent any spare memory. Nothing for a pipeline that is too long to plan.
std::optional<Memory> planned_memory(const TrainSettings& settings, const ModelOutline& model,
                                     int ranks, bool on_gpus);

}  // namespace stretto::detail::inline apps
