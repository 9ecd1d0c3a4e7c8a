// What an engine enters in the call log, as typed values. Ranks compare their encodings, and
// describe_logged() makes words of them for a report.
//
// Each value carries the names that its description needs. So a rank can describe a peer's entry
// on the loop's thread, without its own tables, and even if the peer has built another model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <c10/core/ScalarType.h>

#include "stretto/strategies/modes.hpp"
#include "stretto/strategies/sharding/gather_cache.hpp"

namespace stretto::detail::inline strategies {

/// What an engine does that needs the other data ranks. A rank that has run out of work does the
/// same, with zeros for its share. ShardedModel::apply carries them out.
namespace ops {

/// All-gathers a unit's parameters, if they are sharded, before its forward or its backward.
struct Unshard {
  std::size_t unit = 0;
  Phase phase = Phase::forward;
};

/// Frees the gathered parameters again.
struct Reshard {
  std::size_t unit = 0;
};

/// A pass has ended for a flat parameter, whose gradient may now be summed over the data ranks.
struct ReduceGrad {
  std::size_t flat = 0;
};

/// Sums the oldest gradient that each of these data ranks holds. See dealing/rounds.hpp.
struct ReduceHeld {
  std::vector<int> holders;
  bool is_last = false;
};
/// Sums a vector of doubles: the statistics of a SyncBatchNorm, or the totals of an evaluation.
struct AllReduce {
  std::int64_t count = 0;
  bool is_on_host = false;
  /// The number of the StatsAllReduce module that asks, if any does.
  std::optional<std::size_t> stats_module;
  Phase phase = Phase::forward;
};

/// Gathers one whole parameter, for Engine::get_parameter.
struct ReadParameter {
  std::size_t parameter = 0;
};

struct ZeroGrad {};

struct Step {
  double lr = 0;
  /// Its number among the optimizers of a Python model.
  std::size_t optimizer = 0;
};

/// An op that the engine's Face defines and carries out, such as a write to a weight.
struct Scripted {
  std::string payload;
};

}  // namespace ops

using Op =
    std::variant<ops::Unshard, ops::Reshard, ops::ReduceGrad, ops::AllReduce, ops::ReadParameter,
                 ops::ZeroGrad, ops::Step, ops::Scripted, ops::ReduceHeld>;

struct LoggedOp {
  /// The engine's number among those of the same ranks, from 0.
  std::uint64_t engine = 0;
  Op op;
  /// The name of the unit, flat parameter, module or parameter that the op acts on. For a
  /// Scripted op, its whole description.
  std::string subject;
};

/// What each rank's own program must do. These are logged only so that ranks which differ get an
/// error, and no rank can follow a peer through them.
namespace checks {

struct EngineSettings {
  /// The index of its type in stretto::Optimizer, and its fields in order.
  std::size_t optimizer = 0;
  std::vector<std::variant<double, bool>> optimizer_fields;
  /// Each group's lr_scale and weight_decay.
  std::vector<std::pair<double, double>> groups;
  Sharding sharding = Sharding::fsdp;
  int shard_group = 0;
  PipelineOptions pipeline;
  TensorParallelOptions tensor;
  c10::ScalarType dtype = c10::kFloat;
  double clip = 0;
  std::optional<std::uint64_t> seed;
  bool overlap = true;
  bool offload = false;
  std::uint64_t memory_bytes = 0;
  Wire wire = Wire::fp32;
  /// For reproducible sums: the number of compute threads, which on a GPU counts as 1.
  std::optional<int> reproducible_threads;
  int repeat_every = 0;
};

struct HasParameter {
  std::string name;
  c10::ScalarType dtype = c10::kFloat;
  std::vector<std::int64_t> shape;
  bool is_trainable = true;
  /// The name of its unit, unless that is the root.
  std::optional<std::string> unit;
};

struct EndOfParameters {};

struct HasBuffer {
  std::string name;
  c10::ScalarType dtype = c10::kFloat;
  std::vector<std::int64_t> shape;
};

struct EndOfBuffers {};

struct SetParameter {
  std::string name;
};

struct RunMicrobatches {
  /// "Engine::run" or "Engine::evaluate".
  std::string method;
  std::int64_t count = 0;
};

struct PipelineForward {};

/// The rank has left a join. See uneven_join.hpp.
struct Joined {};

/// The rank waits in a join, and has read an entry that it cannot follow. No working rank logs
/// this, so it makes the call log report the mismatch.
struct CannotFollow {
  /// The method of Engine that it waits in.
  std::string method;
};

}  // namespace checks

using LoggedValue = std::variant<LoggedOp, checks::EngineSettings, checks::HasParameter,
                                 checks::EndOfParameters, checks::HasBuffer, checks::EndOfBuffers,
                                 checks::SetParameter, checks::RunMicrobatches,
                                 checks::PipelineForward, checks::Joined, checks::CannotFollow>;

std::string encode_logged(const LoggedValue& value);
LoggedValue decode_logged(const std::string& encoded);
/// Puts an encoded LoggedValue into words that complete "rank 2 ...".
std::string describe_logged(const std::string& encoded);

}  // namespace stretto::detail::inline strategies
