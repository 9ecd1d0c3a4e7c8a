#include "stretto/strategies/layers.hpp"

#include <cmath>

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/nn/init.h>
#include <torch/types.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/strategies/activation_checkpointing/random.hpp"
#include "stretto/strategies/tensor_parallel/chunked_loss.hpp"
#include "stretto/strategies/tensor_parallel/product.hpp"
#include "stretto/strategies/tensor_parallel/transfers.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto {
namespace {

using detail::ShardSpec;
using EnginePointer = std::shared_ptr<detail::EngineInterface>;

bool is_split(const EnginePointer& engine) { return engine && engine->tensor_ranks().size() > 1; }

void expect_usable(const EnginePointer& engine, const at::Tensor& weight,
                   at::IntArrayRef whole_shape) {
  if (is_split(engine) || weight.sizes() == whole_shape) return;
  throw UsageError("a split layer was used after its engine was gone: use Engine::copy_to first");
}

}  // namespace

LinearImpl::LinearImpl(std::int64_t inputs, std::int64_t outputs, const LinearOptions& options)
    : whole_shape_(options.transposed ? std::vector{inputs, outputs}
                                      : std::vector{outputs, inputs}),
      options_(options) {
  const std::int64_t features = options.split == Split::rows ? inputs : outputs;
  if (std::min({inputs, outputs, options.parts, options.head_width}) < 1 ||
      features % options.parts != 0 || features / options.parts % options.head_width != 0) {
    throw UsageError(
        fmt::format("a Linear of {} to {} features cannot have {} parts with heads of width {}",
                    inputs, outputs, options.parts, options.head_width));
  }
  const auto make = [&, bound = 1 / std::sqrt(static_cast<double>(inputs))](at::IntArrayRef shape) {
    return options.skip_init ? torch::empty(shape) : torch::empty(shape).uniform_(-bound, bound);
  };
  weight = register_parameter("weight", make(whole_shape_));
  if (options.bias) bias = register_parameter("bias", make({outputs}));
}

std::optional<ShardSpec> LinearImpl::shard_spec_of(const std::string& parameter) const {
  const bool by_columns = options_.split == Split::columns;
  if (options_.split == Split::none || (parameter == "bias" && !by_columns)) return std::nullopt;
  const bool is_first = parameter == "bias" || by_columns != options_.transposed;
  return ShardSpec{is_first ? 0 : 1, options_.parts, options_.head_width};
}

bool LinearImpl::take_style(const std::string& style) {
  const bool by_columns =
      style == "colwise" || style == "packed_colwise" || style == "colwise_gather_output";
  if (!by_columns && style != "rowwise" && style != "rowwise_split_input") return false;
  options_.split = by_columns ? Split::columns : Split::rows;
  is_whole_outside_ = style == "colwise_gather_output" || style == "rowwise_split_input";
  if (is_whole_outside_) options_.parts = options_.head_width = 1;
  if (style == "packed_colwise" && options_.parts == 1) options_.parts = 2;
  return !by_columns || whole_shape_[options_.transposed ? 1 : 0] % options_.parts == 0;
}

at::Tensor LinearImpl::forward(const at::Tensor& input) {
  const EnginePointer engine = engine_.lock();
  const bool converts = is_whole_outside_ && is_split(engine);
  if (options_.split == Split::columns) {
    const at::Tensor share = forward_with({}, input).front();
    return converts ? join_split(engine->tensor_ranks(), share, -1) : share;
  }
  expect_usable(engine, weight, whole_shape_);
  if (options_.split == Split::none || !is_split(engine)) {
    return detail::multiply(engine, input, {{weight, bias, options_.transposed}}, false).front();
  }
  at::Tensor share = input;
  if (converts) {
    const World& ranks = engine->tensor_ranks();
    const detail::Range own =
        detail::TensorPlace{ranks.rank(), ranks.size()}.share_of(input.size(-1));
    share = detail::sum_gradients(engine, input).narrow(-1, own.begin, own.count);
  }
  const at::Tensor sum = detail::sum_terms(
      engine, detail::multiply(engine, share, {{weight, {}, options_.transposed}}, false).front());
  return bias.defined() ? sum + bias : sum;
}

std::vector<at::Tensor> LinearImpl::forward_with(const std::vector<const LinearImpl*>& others,
                                                 const at::Tensor& input) const {
  const EnginePointer engine = engine_.lock();
  std::vector layers{this};
  layers.insert(layers.end(), others.begin(), others.end());
  std::vector<detail::Factor> factors;
  for (const LinearImpl* layer : layers) {
    if (!layer || layer->options_.split != Split::columns || layer->engine_.lock() != engine) {
      throw UsageError("forward_with takes layers of one model that are split by columns");
    }
    expect_usable(engine, layer->weight, layer->whole_shape_);
    factors.push_back({layer->weight, layer->bias, layer->options_.transposed});
  }
  if (is_split(engine)) check_first_input(*engine, input);
  return detail::multiply(engine, input, factors, is_split(engine));
}

at::Tensor LinearImpl::cross_entropy(const at::Tensor& input, const at::Tensor& targets) const {
  if (options_.split == Split::rows || options_.parts > 1) {
    throw UsageError("cross_entropy takes a layer of one part that is not split by rows");
  }
  const EnginePointer engine = engine_.lock();
  expect_usable(engine, weight, whole_shape_);
  const bool has_share = is_split(engine) && options_.split == Split::columns;
  if (has_share) check_first_input(*engine, input);
  return detail::chunked_cross_entropy(engine, input, {weight, bias, options_.transposed}, targets,
                                       whole_shape_[options_.transposed ? 1 : 0], has_share);
}

void LinearImpl::check_first_input(detail::EngineInterface& engine, const at::Tensor& input) const {
  if (engine.splits_sequence()) return engine.check_sequence(input);
  if (!std::exchange(has_checked_input_, true)) detail::expect_same_input(engine, input);
}

at::Tensor LinearImpl::shared(const at::Tensor& parameter) const {
  const EnginePointer engine = engine_.lock();
  // With the sequence split, the step sums the gradient of every parameter that is not split.
  if (!is_split(engine) || engine->splits_sequence()) return parameter;
  return detail::sum_gradients(engine, parameter);
}

EmbeddingImpl::EmbeddingImpl(std::int64_t rows, std::int64_t width,
                             std::optional<std::int64_t> padding, bool skip_init)
    : whole_shape_{rows, width}, padding_(padding) {
  if (rows < 1 || width < 1 || padding.value_or(0) < 0 || padding.value_or(0) >= rows) {
    throw UsageError(fmt::format("an Embedding cannot have {} rows of width {}{}", rows, width,
                                 padding ? fmt::format(" and padding in row {}", *padding) : ""));
  }
  const at::Tensor values = skip_init ? torch::empty(whole_shape_) : torch::randn(whole_shape_);
  if (padding) values[*padding].zero_();
  weight = register_parameter("weight", values);
}

std::optional<ShardSpec> EmbeddingImpl::shard_spec_of(const std::string& /*parameter*/) const {
  return ShardSpec{};
}

at::Tensor EmbeddingImpl::forward(const at::Tensor& ids) {
  const EnginePointer engine = engine_.lock();
  expect_usable(engine, weight, whole_shape_);
  if (!is_split(engine)) return at::embedding(weight, ids, padding_.value_or(-1));

  if (!std::exchange(has_checked_input_, true)) detail::expect_same_input(*engine, ids);
  const World& ranks = engine->tensor_ranks();
  const detail::Range own =
      detail::TensorPlace{ranks.rank(), ranks.size()}.share_of(whole_shape_[0]);
  detail::assert_on_device(((ids >= 0) & (ids < whole_shape_[0])).all(),
                           "an id is outside the Embedding");
  const at::Tensor is_elsewhere = (ids < own.begin) | (ids >= own.end());
  const bool has_padding = padding_ >= own.begin && padding_ < own.end();
  const at::Tensor rows = at::embedding(weight, (ids - own.begin).masked_fill(is_elsewhere, 0),
                                        has_padding ? *padding_ - own.begin : -1);
  return detail::sum_terms(engine, rows.masked_fill(is_elsewhere.unsqueeze(-1), 0));
}

// The key comes from the generator, so a recomputed unit draws the same again.
SplitRandom::SplitRandom(const LinearImpl& layer) {
  const EnginePointer engine = layer.engine_.lock();
  if (!is_split(engine)) return;
  const World& ranks = engine->tensor_ranks();
  const auto key = at::empty({}, at::kLong).random_().item<std::int64_t>();
  guard_ =
      std::make_shared<detail::RandomGuard>(ranks.device(), detail::hash_of(key, ranks.rank()));
}

}  // namespace stretto
