// How a checkpoint names its tensors.
#pragma once

#include <string>

namespace stretto::detail::inline training {

/// The first engine has no name.
inline std::string engine_prefix(const std::string& name) {
  return name.empty() ? "engine/" : "engine." + name + "/";
}

/// Tells apart engines on different subsets that have the same name. The first, number 0, keeps its
/// prefix.
inline std::string subset_prefix(std::string prefix, int number) {
  return number == 0 ? prefix : prefix.insert(prefix.size() - 1, "#" + std::to_string(number));
}

inline std::string shared_name(const std::string& name) { return "shared/" + name; }

inline std::string per_rank_name(int rank, const std::string& name) {
  return "rank." + std::to_string(rank) + "/" + name;
}

}  // namespace stretto::detail::inline training
