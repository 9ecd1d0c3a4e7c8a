// The collectives between tensor ranks. Between split layers, an activation is either whole on
// every rank or, with the sequence split, each rank has an equal part of its dimension -2.
#pragma once

#include <memory>

#include "stretto/strategies/unit_host.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto::detail::inline strategies {

/// With dimension -2 as two: the rank, and the position in its part.
at::Tensor parts_of_sequence(const at::Tensor& whole, int ranks);

/// Starts making whole an activation that is as it is between layers.
Pending start_all_gather(const UnitHost& host, const at::Tensor& activation);
/// Starts summing the ranks' terms into one that is as it is between layers. It may overwrite them.
Pending start_sum(const UnitHost& host, const at::Tensor& terms);

/// start_sum, with start_all_gather as its backward.
at::Tensor sum_terms(const std::shared_ptr<UnitHost>& host, const at::Tensor& terms);
/// Does nothing, with a sum over the ranks as its backward.
at::Tensor sum_gradients(const std::shared_ptr<UnitHost>& host, const at::Tensor& value);

/// Whether all tensor ranks have this input, but for rounding. It waits for the device.
bool is_same_on_all_ranks(const UnitHost& host, const at::Tensor& input);
/// Throws on every rank unless they have.
void expect_same_input(const UnitHost& host, const at::Tensor& input);

/// A graph holds its host weakly. Throws if it has outlived it.
std::shared_ptr<UnitHost> expect_alive(const std::weak_ptr<UnitHost>& host);

}  // namespace stretto::detail::inline strategies
