#include "apps/models/hub_cache.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <regex>
#include <utility>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

/// As the hub's client does it: `~`, and then `$NAME` and `${NAME}` where those are set.
std::string expanded(std::string path) {
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, "${HOME}");
  const std::regex variable(R"(\$(?:(\w+)|\{(\w+)\}))");
  std::string done;
  for (std::smatch found; std::regex_search(path, found, variable); path = found.suffix()) {
    const char* value = std::getenv((found.str(1) + found.str(2)).c_str());
    done += found.prefix().str() + (value != nullptr ? value : found.str());
  }
  return done + path;
}

fs::path cache_folder() {
  constexpr std::array<std::pair<const char*, const char*>, 5> places{
      {{"HF_HUB_CACHE", ""},
       {"HUGGINGFACE_HUB_CACHE", ""},
       {"HF_HOME", "hub"},
       {"XDG_CACHE_HOME", "huggingface/hub"},
       {"HOME", ".cache/huggingface/hub"}}};
  for (const auto& [variable, below] : places) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(expanded(value)) / below;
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

}  // namespace stretto::detail::inline apps
