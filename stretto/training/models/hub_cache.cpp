#include "stretto/training/models/hub_cache.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

fs::path cache_folder() {
  constexpr std::array<std::pair<const char*, const char*>, 4> places{
      {{"HF_HUB_CACHE", ""},
       {"HF_HOME", "hub"},
       {"XDG_CACHE_HOME", "huggingface/hub"},
       {"HOME", ".cache/huggingface/hub"}}};
  for (const auto& [variable, below] : places) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return {};
}

}  // namespace

bool is_hub_name(std::string_view text) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' ||
           letter == '/';
  };
  return std::ranges::count(text, '/') == 1 && std::ranges::all_of(text, is_allowed) &&
         !text.starts_with('/') && !text.starts_with('.') && !text.ends_with('/');
}

std::optional<fs::path> cached_snapshot(const std::string& name_or_folder) {
  fs::path repository = name_or_folder;
  if (!is_taken(repository) && is_hub_name(name_or_folder)) {
    repository = cache_folder() / ("models--" + repository.parent_path().native() + "--" +
                                   repository.filename().native());
  }
  std::string commit;
  std::ifstream(repository / "refs" / "main") >> commit;
  if (commit.empty()) return std::nullopt;
  return repository / "snapshots" / commit;
}

}  // namespace stretto::detail
