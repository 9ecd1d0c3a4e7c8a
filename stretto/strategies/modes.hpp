// The ways in which a model is sharded, split and computed. It includes no LibTorch, so that the
// command can name them.
#pragma once

#include <vector>

namespace stretto {

/// Master weights, gradient sums and optimizer state are fp32 in all three. fp16 also scales the
/// loss.
enum class Precision { fp32, bf16, fp16 };

/// What is sharded among the data ranks: nothing; optimizer state; gradients too; parameters too.
/// `automatic` is fsdp, which then spends spare memory on sending and recomputing less.
enum class Sharding { ddp, zero1, zero2, fsdp, automatic };

/// The type in which gradients travel between data ranks. They are summed in fp32 in all three.
/// int8 also carries the weights that fsdp gathers.
enum class Wire { fp32, bf16, int8 };

/// Of int8, the elements that share one scale. No block spans two parameters.
constexpr int wire_block = 64;

/// What an element of that size takes on the wire.
constexpr double wire_bytes(Wire wire, double own_bytes) {
  if (wire == Wire::fp32) return own_bytes;
  return wire == Wire::bf16 ? 2 : 1 + (double{sizeof(float)} / wire_block);
}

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
