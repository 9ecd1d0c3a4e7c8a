// The collectives between tensor ranks. Between split layers, an activation is either whole on
// every rank or, with the sequence split, each rank has an equal part of its dimension -2.
#pragma once

#include <memory>

#include "stretto/strategies/engine_interface.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto::detail::inline strategies {

/// Unflattens dimension -2 into two: the rank, and the position within that rank's part.
at::Tensor parts_of_sequence(const at::Tensor& whole, int ranks);

/// Starts gathering the whole sequence of an activation. If that is not split, it does nothing.
Pending start_all_gather(const EngineInterface& engine, const at::Tensor& activation);
/// Starts summing the ranks' terms, and may overwrite them. It is an all-reduce or, with the
/// sequence split, a reduce-scatter.
Pending start_sum(const EngineInterface& engine, const at::Tensor& terms);

/// start_sum, with start_all_gather as its backward.
at::Tensor sum_terms(const std::shared_ptr<EngineInterface>& engine, const at::Tensor& terms);
/// The identity, with a sum over the ranks as its backward.
at::Tensor sum_gradients(const std::shared_ptr<EngineInterface>& engine, const at::Tensor& value);

/// Whether all tensor ranks have this input, but for rounding. It waits for the device.
bool is_same_on_all_ranks(const EngineInterface& engine, const at::Tensor& input);
/// Throws on every rank unless all have the same input.
void expect_same_input(const EngineInterface& engine, const at::Tensor& input);

/// A graph holds its engine weakly. Throws if the graph has outlived it.
std::shared_ptr<EngineInterface> expect_alive(const std::weak_ptr<EngineInterface>& engine);

}  // namespace stretto::detail::inline strategies
