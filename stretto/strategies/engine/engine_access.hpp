// An engine's parts, for the layers above it.
#pragma once

#include "stretto/strategies/autograd/autograd_hooks.hpp"

namespace stretto::detail::inline strategies {

struct EngineAccess {
  static ShardedModel& model(Engine& engine);
  static AutogradHooks& hooks(Engine& engine);
  /// Engine::step, for one of several optimizers.
  static StepResult step(Engine& engine, std::size_t optimizer);
  /// Engine::run for a module: calls `pass` with the index of each of this rank's microbatches.
  static void deal(Engine& engine, std::int64_t count,
                   const std::function<void(std::int64_t)>& pass);
  /// Says that passes draw from a generator that is not LibTorch's.
  static void note_draws(Engine& engine);
  /// Makes it a new engine of `module`, which goes on counting the old one's steps. Every rank
  /// calls it, between passes, when no all-gather or save is under way.
  static void lay_out_again(Engine& engine, torch::nn::Module& module, const Optimizer& optimizer);
};

}  // namespace stretto::detail::inline strategies
