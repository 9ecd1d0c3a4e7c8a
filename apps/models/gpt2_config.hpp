// GPT-2's config.json. Every key that changes the maths is honoured here or refused by name.
#pragma once

#include <cstdint>
#include <optional>

#include "apps/models/config_keys.hpp"
#include "apps/models/outline.hpp"

namespace stretto::detail::inline apps {

/// The defaults are those of transformers.
struct Gpt2Config {
  std::int64_t vocabulary = 50257;
  std::int64_t positions = 1024;
  std::int64_t width = 768;
  std::int64_t layers = 12;
  std::int64_t heads = 12;
  std::int64_t mlp_width = 3072;
  Activation activation = Activation::gelu_tanh;
  double norm_epsilon = 1e-5;
  double initial_deviation = 0.02;
  double embedding_dropout = 0.1;
  double attention_dropout = 0.1;
  double residual_dropout = 0.1;
  bool scale_by_head_width = true;
  bool scale_by_layer = false;
  bool tied = true;
};

/// `dropout` overrides every rate. Throws a UsageError.
Gpt2Config read_gpt2_config(const JsonObject& json, std::optional<double> dropout);

ModelOutline outline_of(const Gpt2Config& config);

}  // namespace stretto::detail::inline apps
