// What can be known of a language model from its config alone, whatever its architecture. It is
// enough to check weights and data without LibTorch.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "stretto/strategies/parameter_group.hpp"

namespace stretto::detail {

struct ModelOutline {
  /// The class in transformers that loads it.
  std::string class_name;
  std::int64_t vocabulary = 0;
  std::int64_t positions = 0;
  /// In the model's order, a tied one once.
  std::vector<ParameterInfo> parameters;
  /// As a Blueprint's.
  std::map<std::string, std::string> ties;
  /// Files saved from the model without its head leave this off their names.
  std::string base_prefix;
  /// How the names end of buffers that old files hold, and that are no longer used.
  std::vector<std::string> obsolete_suffixes;
  /// Roughly how many numbers a forward pass keeps for each token.
  std::int64_t activations_per_token = 0;
  /// And for each pair of tokens in a sample, where attention has to keep its scores.
  std::int64_t activations_per_pair = 0;

  std::int64_t parameter_count() const {
    std::int64_t total = 0;
    for (const ParameterInfo& parameter : parameters) {
      std::int64_t elements = 1;
      for (const std::int64_t extent : parameter.shape) elements *= extent;
      total += elements;
    }
    return total;
  }
};

}  // namespace stretto::detail
