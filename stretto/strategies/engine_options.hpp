// How an Engine shards and updates its model. Every rank gives the same options.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "stretto/strategies/modes.hpp"
#include "stretto/strategies/optimizers.hpp"
#include "stretto/strategies/strategy.hpp"

namespace stretto {
namespace detail::inline strategies {

/// The axes whose transfers a model's own modules make, as Python's do under a plan. Each group of
/// either is that many consecutive data ranks, which compute parts of each other's microbatches.
struct PlannedAxes {
  int expert = 1;
  int context = 1;
};

}  // namespace detail::inline strategies

/// Programs name these in order, so new ones go at the end.
struct EngineOptions {
  Sharding sharding = Sharding::fsdp;
  /// HSDP: shard within groups of this many consecutive data ranks, and replicate across the
  /// groups. With 0, all data ranks are one group.
  int shard_group = 0;
  /// The World's size divided by these two is the number of data ranks, among which `sharding`
  /// applies.
  PipelineOptions pipeline;
  TensorParallelOptions tensor;
  Precision precision = Precision::fp32;
  /// Activation checkpointing: the innermost units keep only their inputs, and run again in
  /// backward.
  bool recompute = false;
  /// The greatest global norm of the gradient. 0 does not clip.
  double clip = 0;
  std::vector<ParameterGroup> groups;
  /// Without one, the learning rate is constant.
  LrSchedule schedule;
  /// Decides a blueprint's initial weights (0 if unset). If set, random numbers drawn inside units
  /// follow the step, microbatch and unit, and no longer the rank's global generator. Tensor ranks
  /// always have one.
  std::optional<std::uint64_t> seed;
  /// If false, every transfer is waited for where it starts. The results are the same, bit for bit.
  bool overlap = true;
  /// The gradients of parameters outside every unit are reduced in buckets of about this size.
  std::size_t bucket_bytes = std::size_t{16} << 20;
  /// Master weights, summed gradients and the optimizer live in host memory, and step on the CPU.
  /// Gradients leave the GPU on their own stream during backward. The step waits for all of them,
  /// since clipping needs the whole norm. A checkpoint does not record this option. On a CPU rank
  /// it gives the same bits, and only costs memory.
  bool offload = false;
  /// For Sharding::automatic, the most that a rank may take: on a CPU its whole process, and on a
  /// GPU what LibTorch and Stretto hold there. With 0, it follows from what is free.
  std::uint64_t memory_bytes = 0;
  /// The narrow ones change the numbers.
  Wire wire = Wire::fp32;
  /// Gets what Sharding::automatic has chosen, on rank 0. Without it, that is printed to stderr.
  std::function<void(const std::string& line)> report;
  /// For tensor ranks: maps names of Stretto's layers to styles, in place of their own `split`. A
  /// name may leave out its beginning, and `*` stands for any text within one of its parts.
  std::map<std::string, std::string> plan;
  /// An actor of this rank that exchanges the gradients and weights. See strategy.hpp.
  ActorRef<StrategyMessages> strategy;
  /// The same bits on any number of data ranks and in any sharding mode, for the same microbatches,
  /// threads and processor. It implies a `seed`. See docs/parallelism.md.
  bool reproducible = false;
  /// Under `reproducible`, run() repeats one microbatch in this many on another rank, to find a
  /// rank that computes wrongly. 0 is never.
  int repeat_every = 128;
  /// Only the Python package sets it.
  std::optional<detail::PlannedAxes> planned;
};

}  // namespace stretto
