// Layers that tensor ranks split between them, and whose weight gradients a zero-bubble pipeline
// can defer. They are built whole, with the parameters and initial values of LibTorch's layers.
// Without an engine, or with one tensor rank, they are those layers.
//
//   stretto::Linear up{width, 4 * width, {.split = stretto::Split::columns}};
//   stretto::Linear down{4 * width, width, {.split = stretto::Split::rows}};
//   y = down(torch::gelu(up(x)));
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include "stretto/strategies/engine_interface.hpp"
#include "stretto/tensors/world.hpp"

namespace stretto {

enum class Split {
  none,
  /// Takes whole features, and gives this rank's share of the output features.
  columns,
  /// Takes this rank's share of the input features, and gives whole ones.
  rows,
};

struct LinearOptions {
  Split split = Split::none;
  bool bias = true;
  /// The split features are this many equal matrices side by side, as Q, K and V are when fused. A
  /// rank has its share of each.
  std::int64_t parts = 1;
  /// Every rank gets the same number of whole heads of this width. At 1, shares may differ by one.
  std::int64_t head_width = 1;
  /// The weight is [inputs, outputs], as GPT-2's are.
  bool transposed = false;
  /// Leaves the parameters unfilled, for a Blueprint whose `initialise` fills them all.
  bool skip_init = false;
};

class LinearImpl : public torch::nn::Module, public detail::SplitLayer {
 public:
  LinearImpl(std::int64_t inputs, std::int64_t outputs, const LinearOptions& options = {});

  at::Tensor forward(const at::Tensor& input);
  /// The outputs of this layer and of `others`, all split by columns, with one transfer for all.
  std::vector<at::Tensor> forward_with(const std::vector<const LinearImpl*>& others,
                                       const at::Tensor& input) const;
  /// The cross-entropy of this layer's outputs, in fp32 and summed over the targets, of which -100
  /// is ignored. It is made a chunk of rows at a time, so its memory has a bound. For a
  /// layer that is split by columns, or not at all.
  at::Tensor cross_entropy(const at::Tensor& input, const at::Tensor& targets) const;
  /// Pass through here a parameter that is not split before it meets this layer's split outputs, as
  /// a norm's gain on each head does. Its gradient is then summed over the ranks.
  at::Tensor shared(const at::Tensor& parameter) const;

  at::Tensor weight;
  at::Tensor bias;

 private:
  friend class SplitRandom;
  std::optional<detail::ShardSpec> shard_spec_of(const std::string& parameter) const override;
  bool take_style(const std::string& style) override;
  void check_first_input(detail::EngineInterface& engine, const at::Tensor& input) const;

  std::vector<std::int64_t> whole_shape_;
  LinearOptions options_;
  /// The split features are whole outside the layer.
  bool is_whole_outside_ = false;
  mutable bool has_checked_input_ = false;
};

class Linear : public torch::nn::ModuleHolder<LinearImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  Linear(std::int64_t inputs, std::int64_t outputs, const LinearOptions& options)
      : ModuleHolder(std::make_shared<LinearImpl>(inputs, outputs, options)) {}
};

/// Each rank holds a share of the rows, as a Linear split by columns does, so the two can be tied.
class EmbeddingImpl : public torch::nn::Module, public detail::SplitLayer {
 public:
  /// Looking up the row `padding` gives it no gradient. `skip_init` is as in LinearOptions.
  EmbeddingImpl(std::int64_t rows, std::int64_t width, std::optional<std::int64_t> padding = {},
                bool skip_init = false);

  at::Tensor forward(const at::Tensor& ids);

  at::Tensor weight;

 private:
  std::optional<detail::ShardSpec> shard_spec_of(const std::string& parameter) const override;
  bool take_style(const std::string& style) override { return style == "embedding_rowwise"; }

  std::vector<std::int64_t> whole_shape_;
  std::optional<std::int64_t> padding_;
  bool has_checked_input_ = false;
};

TORCH_MODULE(Embedding);

/// While it lives, each tensor rank draws other random numbers. Hold one around dropout on a
/// layer's split outputs. Everywhere else inside a unit, the ranks draw the same.
class SplitRandom {
 public:
  explicit SplitRandom(const LinearImpl& layer);

 private:
  std::shared_ptr<void> guard_;
};

/// The summed cross-entropy, in fp32, of logits whose last dimension is split over `tensor_ranks`.
/// A target of -100 is ignored.
at::Tensor split_cross_entropy(const World& tensor_ranks, const at::Tensor& logits,
                               const at::Tensor& targets);

/// This rank's part of dimension -2. With the sequence split, a model that does not begin with an
/// Embedding passes its input through here. Its first column layer throws otherwise.
at::Tensor split_sequence(const World& tensor_ranks, const at::Tensor& whole);

/// Joins the ranks' shares of a model's output, for a loss of your own.
at::Tensor join_split(const World& tensor_ranks, const at::Tensor& share, std::int64_t dimension);

}  // namespace stretto
