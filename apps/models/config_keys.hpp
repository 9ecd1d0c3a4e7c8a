// Reads the kinds of value that every architecture's config.json has. Each function gives
// `fallback` for a key that is absent, and throws a UsageError that names a key that is wrong.
#pragma once

#include <cstdint>
#include <string>

#include "stretto/training/formats/json.hpp"

namespace stretto::detail::inline apps {

enum class Activation { gelu, gelu_tanh, quick_gelu, relu, silu };

// Far past any real model, and small enough that counting parameters cannot overflow.
constexpr std::int64_t max_extent = std::int64_t{1} << 22;
constexpr std::int64_t max_layers = 10'000;

std::int64_t read_extent(const JsonObject& json, const std::string& key, std::int64_t fallback,
                         std::int64_t most = max_extent);
/// A count of heads that divides `width`.
std::int64_t read_heads(const JsonObject& json, const std::string& key, std::int64_t fallback,
                        std::int64_t width);
/// At least 0 and less than 1.
double read_fraction(const JsonObject& json, const std::string& key, double fallback);
/// A null counts as false, as it does in Python.
bool read_bool(const JsonObject& json, const std::string& key, bool fallback);
Activation read_activation(const JsonObject& json, const std::string& key, Activation fallback);
double read_initial_deviation(const JsonObject& json, double fallback);

}  // namespace stretto::detail::inline apps
