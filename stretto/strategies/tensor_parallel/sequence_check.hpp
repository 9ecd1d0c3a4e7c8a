// Finds a model whose tensor ranks split the sequence, but whose first column layer is given the
// whole of it. The shapes would all fit, and every position would count once for each rank.
#pragma once

#include <cstdint>
#include <optional>

#include "stretto/strategies/engine_interface.hpp"
#include "stretto/strategies/mesh.hpp"

namespace stretto::detail::inline strategies {

class SequenceCheck {
 public:
  /// Whatever divides a sequence among tensor ranks calls it, with or without an engine.
  static void count_split();

  explicit SequenceCheck(const Mesh& mesh);

  /// Called with each input of a column layer. Only the first is looked at, which waits for the
  /// device.
  void on_input(const EngineInterface& engine, const at::Tensor& input);
  /// Throws UsageError unless that input was split. In a pipeline an earlier stage may have done
  /// that, so all stages call it together once they have run.
  void conclude();

 private:
  const Mesh& mesh_;
  const std::uint64_t splits_before_;
  /// How many splits the process had made when the first input came.
  std::optional<std::uint64_t> splits_by_input_;
  bool is_input_alike_ = false;
  bool has_concluded_ = false;
};

}  // namespace stretto::detail::inline strategies
