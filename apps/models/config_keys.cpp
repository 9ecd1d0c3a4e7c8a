#include "apps/models/config_keys.hpp"

#include <map>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace stretto::detail::inline apps {

std::int64_t read_extent(const JsonObject& json, const std::string& key, std::int64_t fallback,
                         std::int64_t most) {
  const std::int64_t value = json.integer(key).value_or(fallback);
  if (value < 1 || value > most) json.refuse_key(key, fmt::format("it must be 1 to {}", most));
  return value;
}

std::int64_t read_heads(const JsonObject& json, const std::string& key, std::int64_t fallback,
                        std::int64_t width) {
  const std::int64_t heads = read_extent(json, key, fallback);
  if (width % heads != 0) {
    json.refuse_key(key, fmt::format("{} heads do not divide the width of {}", heads, width));
  }
  return heads;
}

double read_fraction(const JsonObject& json, const std::string& key, double fallback) {
  const double value = json.number(key).value_or(fallback);
  if (value < 0 || value >= 1) json.refuse_key(key, "it must be at least 0 and less than 1");
  return value;
}

bool read_bool(const JsonObject& json, const std::string& key, bool fallback) {
  return json.contains(key) ? json.boolean(key).value_or(false) : fallback;
}

Activation read_activation(const JsonObject& json, const std::string& key, Activation fallback) {
  const std::map<std::string, Activation> known = {{"gelu", Activation::gelu},
                                                   {"gelu_python", Activation::gelu},
                                                   {"gelu_new", Activation::gelu_tanh},
                                                   {"gelu_fast", Activation::gelu_tanh},
                                                   {"gelu_pytorch_tanh", Activation::gelu_tanh},
                                                   {"quick_gelu", Activation::quick_gelu},
                                                   {"relu", Activation::relu},
                                                   {"silu", Activation::silu},
                                                   {"swish", Activation::silu}};
  const auto name = json.string(key);
  if (!name) return fallback;
  const auto found = known.find(*name);
  if (found == known.end()) {
    json.refuse_key(
        key, fmt::format("the supported ones are {}", fmt::join(std::views::keys(known), ", ")));
  }
  return found->second;
}

double read_initial_deviation(const JsonObject& json, double fallback) {
  const double value = json.number("initializer_range").value_or(fallback);
  if (value < 0) json.refuse_key("initializer_range", "it must be at least 0");
  return value;
}

}  // namespace stretto::detail::inline apps
