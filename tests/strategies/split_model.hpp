// A small language model that can be split every way, and the same maths in plain operators.
//
// Its embedding is tied to its head, its vocabulary of 11 divides among no ranks, and its gated
// layers have fused matrices. Integer ids and an undefined tensor cross every boundary.
#pragma once

#include "stretto/strategies/layers.hpp"
#include "tests/strategies/harness.hpp"

namespace stretto::testing {

constexpr std::array all_schedules{PipelineSchedule::gpipe, PipelineSchedule::one_f_one_b,
                                   PipelineSchedule::interleaved, PipelineSchedule::zero_bubble};

Blueprint split_model(double dropout = 0);
/// Each has another shape. The third has no target that counts.
Microbatches token_batch(std::int64_t count, std::int64_t first = 0);
LossFunction token_loss(const Engine& engine);

struct SplitCase {
  /// The microbatches of each run() of a step.
  std::vector<std::int64_t> runs{5};
  double dropout = 0;
  double tolerance = 1e-5;
};

/// Two clipped steps of SGD. The last entry of `steps` has the loss of an evaluation after them.
History train_split(const World& world, EngineOptions options, const SplitCase& test = {});
/// Compares that with plain operators and autograd, from the weights that one rank starts with.
void expect_plain_numbers(const World& world, const EngineOptions& options,
                          const SplitCase& test = {});

}  // namespace stretto::testing
