// What can be known of a language model from its config alone, whatever its architecture. It is
// enough to check weights, data and layouts, and to estimate memory, without LibTorch.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "stretto/strategies/optimizer_settings.hpp"

namespace stretto::detail::inline apps {

struct ParameterOutline {
  /// In full, with its block's prefix.
  std::string name;
  std::vector<std::int64_t> shape;
  /// Each tensor rank has only a share of it.
  bool is_split = false;

  std::int64_t elements() const;
};

/// Roughly how many numbers a block's forward pass keeps for backward, over all tensor ranks.
struct Activations {
  /// Every tensor rank has all of these, unless the sequence is split.
  std::int64_t whole_per_token = 0;
  /// Tensor ranks divide these.
  std::int64_t split_per_token = 0;
  /// Tensor ranks divide these too. They are kept for each pair of tokens in a sample, where
  /// attention has to keep its scores.
  std::int64_t split_per_pair = 0;
  /// Tensor ranks divide these too. They are kept only where attention has to repeat grouped keys
  /// and values, as on a GPU in fp32.
  std::int64_t repeated_per_token = 0;
  /// Of the first two, those that the kernels of fused.hpp do without.
  std::int64_t unfused_whole_per_token = 0;
  std::int64_t unfused_split_per_token = 0;
};

struct BlockOutline {
  /// The same as its BlockFactory's name.
  std::string name;
  /// In the block's order. A tied one is in every block that uses it, by its name there.
  std::vector<ParameterOutline> parameters;
  Activations activations;
  /// The cost of a forward pass.
  std::int64_t multiply_adds_per_token = 0;
  std::int64_t multiply_adds_per_pair = 0;
  /// How often the tensor-parallel ranks all-reduce `width` numbers for each token, in forward and
  /// backward together.
  int tensor_all_reduces = 0;

  /// The multiply-adds of a forward pass for each token, in samples of this length.
  double cost(std::int64_t seq_len) const;
};

/// A dimension that is divided among the tensor-parallel ranks.
struct TensorShare {
  /// A plural: "attention heads".
  std::string what;
  std::int64_t count = 0;
  /// Otherwise it is enough that each rank gets one.
  bool must_be_equal = false;
};

struct ModelOutline {
  /// The class in transformers that loads it.
  std::string class_name;
  std::int64_t vocabulary = 0;
  std::int64_t positions = 0;
  /// How many numbers a block hands to the next for each token.
  std::int64_t width = 0;
  /// The embeddings, each layer, and the head.
  std::vector<BlockOutline> blocks;
  /// The same as Blueprint::ties.
  std::map<std::string, std::string> ties;
  std::vector<TensorShare> tensor_shares;
  /// Files saved from the model without its head leave this off their names.
  std::string base_prefix;
  /// The name suffixes of buffers that old files hold, and that are no longer used.
  std::vector<std::string> obsolete_suffixes;

  /// All parameters in the model's order. A tied one is listed once.
  std::vector<ParameterInfo> parameters() const;
  std::int64_t parameter_count() const;
  /// Each block's cost, as split_into_stages takes them.
  std::vector<double> costs(std::int64_t seq_len) const;
};

/// Appends the last block: a norm with these parameters, and the projection onto the vocabulary.
/// If `tied`, that shares the model's first parameter.
void add_head(ModelOutline& outline, std::vector<ParameterOutline> norm, bool tied);

}  // namespace stretto::detail::inline apps
