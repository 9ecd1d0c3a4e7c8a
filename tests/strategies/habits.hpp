// Runs a training loop that uses its own weights and gradients, both on an engine and in one plain
// LibTorch process, and compares them.
#pragma once

#include "tests/strategies/harness.hpp"

namespace stretto::testing {

struct Notes {
  bool is_first = true;
  int step = 0;
  /// The first rank must note the same as the plain process.
  Tensors values;
};

struct Habits {
  using Habit = std::function<void(Piece&, Notes&)>;

  Build build = three_blocks;
  std::function<at::Tensor(Piece&, const at::Tensor& rows)> loss =
      [](Piece& net, const at::Tensor& x) { return loss_of(net.forward(x)); };
  /// If set, each step begins with a backward pass on other rows.
  Habit after_dry_run;
  Habit before_step;
  Habit after_step;
};

void clip_and_mask(Piece& net, Notes& notes);
void clamp_and_shrink(Piece& net, Notes& notes);

/// A step has three microbatches, so a fourth rank has none. The last rank misses the last step.
void expect_plain_habits(const World& world, const Habits& habits, const EngineOptions& options);

}  // namespace stretto::testing
