// What is done alike with every architecture: building it, scoring it, and drawing text from it.
#pragma once

#include <cstdint>
#include <string>

#include "apps/models/source.hpp"
#include "stretto/strategies/engine.hpp"
#include "stretto/training/data/samples.hpp"

namespace stretto::detail::inline apps {

/// Loads the source's weights one at a time as its blocks are built, if it has any. The blocks'
/// costs are for samples of `seq_len` tokens.
Blueprint blueprint_of(const ModelSource& source, std::int64_t seq_len);

/// The LossFunction of these models, whose head has already summed the cross-entropy.
Loss next_token_loss(const Tensors& outputs, const Tensors& targets);

/// The mean of that loss over the first `count` samples, without dropout. Every rank calls it, and
/// gets the same result. All throw a UsageError if a sample cannot be read.
double mean_loss(const World& world, Engine& engine, const Samples& samples, std::int64_t count,
                 std::int64_t micro_batch);

struct TextRequest {
  /// Not empty.
  std::string prompt;
  std::int64_t bytes = 0;
  /// How many of the latest bytes the model sees: a length that it can be trained on.
  std::int64_t context = 0;
  /// The model takes only lengths that are a multiple of this, as a split sequence must be.
  std::int64_t length_multiple = 1;
  /// 0 always takes the likeliest byte.
  double temperature = 1;
  std::uint64_t seed = 0;
};

/// The prompt and its continuation by a model whose tokens are bytes. Every rank calls it, and gets
/// the same.
std::string generate_text(Engine& engine, at::Device device, const TextRequest& request);

}  // namespace stretto::detail::inline apps
