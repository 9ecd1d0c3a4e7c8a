// What `stretto plan` is asked: a model, a cluster, and the choices that are already made.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "apps/models/outline.hpp"
#include "apps/settings/layouts.hpp"
#include "stretto/strategies/modes.hpp"

namespace stretto::detail::inline apps {

/// Each is what one rank achieves in a second.
struct Speeds {
  double flops = 0;
  double host_bytes = 0;
  double network_bytes = 0;
};

struct Hardware {
  int ranks = 1;
  /// A run of this many ranks lies on one host, if it starts at a multiple of it.
  int ranks_per_host = 1;
  bool has_gpus = false;
  /// The memory of one rank.
  std::optional<double> memory_bytes;
  Speeds speeds;
};

/// The plan chooses what is left empty.
struct Choices {
  std::optional<Sharding> sharding;
  std::optional<int> shard_group;
  std::optional<int> pipeline;
  std::optional<PipelineSchedule> schedule;
  int chunks = PipelineOptions().chunks;
  std::vector<int> blocks_per_stage;
  std::optional<int> tensor;
  std::optional<bool> splits_sequence;
  std::optional<bool> recompute;
  std::optional<std::int64_t> micro_batch;
};

struct PlanRequest {
  ModelOutline model;
  Hardware cluster;
  Choices choices;
  std::int64_t seq_len = 1;
  std::int64_t global_batch = 1;
  Precision precision = Precision::fp32;
  bool tf32 = false;
  /// The bytes of a gradient's element. The engine always uses 4, and other trainers may use 2.
  double gradient_bytes = 4;
  /// How many numbers the optimizer keeps for each parameter.
  int moments = 2;
  bool offloads = false;
  Wire wire = Wire::fp32;

  /// False for a model that is only a count of parameters. Only its weights, gradients and
  /// optimizer state can then be estimated.
  bool has_shapes() const { return model.width > 0; }
  double number_bytes() const { return precision == Precision::fp32 ? 4 : 2; }
  /// What an element of a sharded weight takes as it is gathered, and one of a gradient.
  double gathered_bytes() const {
    return wire == Wire::int8 ? wire_bytes(wire, 4) : number_bytes();
  }
  double reduced_bytes() const { return wire_bytes(wire, gradient_bytes); }
};

/// One answer to every choice.
struct CandidateLayout {
  RunLayout layout;
  Sharding sharding = Sharding::fsdp;
  bool recompute = false;
  std::int64_t micro_batch = 1;

  int shards() const {
    if (sharding == Sharding::ddp) return 1;
    return layout.shard_group > 0 ? layout.shard_group : layout.data_ranks();
  }
  bool cuts_gradients() const { return shards() > 1 && sharding >= Sharding::zero2; }
  bool cuts_parameters() const { return shards() > 1 && sharding >= Sharding::fsdp; }
  /// Into how many parts the activations between split layers are divided.
  int sequence_parts() const { return layout.tensor.splits_sequence ? layout.tensor.ranks : 1; }
  /// The microbatches of the busiest data rank.
  std::int64_t rounds(std::int64_t global_batch) const {
    return ((global_batch - 1) / (micro_batch * layout.data_ranks())) + 1;
  }
};

}  // namespace stretto::detail::inline apps
