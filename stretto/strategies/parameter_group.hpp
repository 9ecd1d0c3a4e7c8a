// Parameters by name and shape, and settings for some of them. It includes no LibTorch.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace stretto {

/// A parameter as the model declared it, however it is sharded.
struct ParameterInfo {
  std::string name;
  std::vector<std::int64_t> shape;
};

/// Other settings for some parameters. A parameter joins the first group that matches it. A group
/// that gets no parameter is an error.
struct ParameterGroup {
  std::function<bool(const ParameterInfo&)> matches;
  /// Multiplies the rate of every step.
  double lr_scale = 1;
  std::optional<double> weight_decay;
};

}  // namespace stretto
