#include "apps/settings/changes.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace stretto::detail::inline apps {
namespace {

constexpr auto deciding_settings = std::to_array<std::string_view>(
    {"data",        "data_format", "steps",        "seq_len",  "global_batch", "dropout",
     "precision",   "tf32",        "optimizer",    "lr",       "min_lr",       "warmup",
     "lr_schedule", "beta1",       "beta2",        "momentum", "weight_decay", "clip",
     "seed",        "no_shuffle",  "data_samples", "wire"});

template <class Matters>
std::vector<std::string> changes(std::string_view before, std::string_view now, Matters matters) {
  const auto earlier = nlohmann::json::parse(before);
  const auto later = nlohmann::json::parse(now);
  nlohmann::json both = earlier;
  both.update(later);
  std::vector<std::string> found;
  for (const auto& item : both.items()) {
    const auto from = earlier.value(item.key(), nlohmann::json());
    const auto to = later.value(item.key(), nlohmann::json());
    if (from == to || !matters(item.key())) continue;
    const std::string key = nlohmann::json(item.key()).dump();
    found.push_back(fmt::format("{} from {} to {}", key, from.dump(), to.dump()));
  }
  return found;
}

}  // namespace

std::vector<std::string> changed_settings(std::string_view before, std::string_view now) {
  // An older version saved fewer.
  return changes(before, now, [saved = nlohmann::json::parse(before)](const std::string& key) {
    return saved.contains(key) && std::ranges::count(deciding_settings, key) > 0;
  });
}

std::vector<std::string> changed_config(std::string_view before, std::string_view now) {
  return changes(before, now, [](const std::string& /*key*/) { return true; });
}

}  // namespace stretto::detail::inline apps
