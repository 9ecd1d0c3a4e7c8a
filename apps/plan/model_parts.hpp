// What each pipeline rank has of a model, on one of its tensor ranks and before any sharding.
// Sizes count numbers, not bytes.
#pragma once

#include <cstdint>
#include <vector>

#include "apps/models/outline.hpp"

namespace stretto::detail::inline apps {

struct BlockPart {
  const BlockOutline* outline = nullptr;
  /// Its largest parameter, whose gradient autograd makes in one piece.
  double largest = 0;
  /// The parameters that belong to it alone.
  double in_unit = 0;
};

struct StagePart {
  int stage = 0;
  std::vector<BlockPart> blocks;
};

struct ModelPart {
  std::vector<StagePart> stages;
  /// The parameters that belong to one block, and those that a tie keeps outside every unit.
  double in_units = 0;
  double tied = 0;
  double units = 0;
  double largest_unit = 0;
  /// The largest block and the largest parameter before they are split. Blocks are built whole and
  /// parameters are saved whole, however many tensor ranks there are.
  double largest_built = 0;
  double largest_whole = 0;
  /// As in BlockOutline, summed.
  double cost = 0;
  double tensor_all_reduces = 0;

  double parameters() const { return in_units + tied; }
};

/// One for each pipeline rank. They point into `model`.
std::vector<ModelPart> model_parts_of(const ModelOutline& model, std::int64_t seq_len,
                                      const std::vector<int>& blocks_per_stage, int pipeline_ranks,
                                      int tensor_ranks);

/// A model without shapes: that many parameters, in equal blocks.
ModelOutline outline_of_count(std::int64_t parameters, int blocks);

}  // namespace stretto::detail::inline apps
