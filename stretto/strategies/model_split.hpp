// How a model is split among ranks that work on the same microbatch. It includes no LibTorch.
#pragma once

#include <vector>

namespace stretto {

enum class PipelineSchedule { gpipe, one_f_one_b, interleaved, zero_bubble };

/// Consecutive blocks of a Blueprint form a stage, and stage s runs on pipeline rank s % ranks.
struct PipelineOptions {
  int ranks = 1;
  PipelineSchedule schedule = PipelineSchedule::one_f_one_b;
  /// The stages of each rank under `interleaved`. The other schedules have one.
  int chunks = 2;
  /// How many blocks each stage has. Left empty, stages are balanced by their blocks' costs.
  std::vector<int> blocks_per_stage;
};

/// Each rank holds a part of every split layer.
struct TensorParallelOptions {
  int ranks = 1;
  /// Between split layers, each rank has only its equal part of an activation's dimension -2.
  bool splits_sequence = false;
};

}  // namespace stretto
