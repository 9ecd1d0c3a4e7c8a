// Deals each epoch's samples to the ranks, every sample exactly once. Which samples a step trains
// on depends on the options and the position alone, never on the number of ranks.
#pragma once

#include <cstdint>
#include <vector>

#include "stretto/tensors/world.hpp"
#include "stretto/training/indices.hpp"

namespace stretto {

/// Every rank must give the same options.
struct SamplerOptions {
  /// The samples of one step, on all ranks together. An epoch's last step may have fewer.
  std::int64_t global_batch = 0;
  bool shuffle = true;
  std::uint64_t seed = 0;
};

/// How far all ranks together have come. It holds for any number of ranks and any global batch.
struct SamplerPosition {
  std::int64_t epoch = 0;
  /// How many of this epoch's samples are done.
  std::int64_t samples = 0;

  auto operator<=>(const SamplerPosition&) const = default;
};

/// Of N ranks, rank r gets places r, r + N, r + 2N... of the epoch's order, as from PyTorch's
/// Python DistributedSampler, but with no padding. N is at most the global batch: any further ranks
/// get nothing. A sampler never changes and never communicates.
class Sampler {
 public:
  /// The samples are numbered from 0 to `count` - 1.
  Sampler(const World& world, std::int64_t count, const SamplerOptions& options);
  Sampler(Rank rank, int ranks, std::int64_t count, const SamplerOptions& options);

  /// This rank's share of each step, from `start` to the end of its epoch. No batch is empty, so a
  /// rank may lack the last step: call Engine::finish() after each epoch.
  std::vector<Indices> batches(SamplerPosition start = {}) const;

  /// The position once `steps` of the steps of `batches(start)` are done. After the last, it is the
  /// start of the next epoch.
  SamplerPosition after(SamplerPosition start, std::int64_t steps) const;

 private:
  /// The steps from `start` to the end of its epoch.
  std::int64_t steps_left(SamplerPosition start) const;

  Rank rank_;
  int ranks_;
  std::int64_t count_;
  SamplerOptions options_;
};

}  // namespace stretto
