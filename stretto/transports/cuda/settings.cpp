#include "stretto/transports/cuda/settings.hpp"

#include <cstdlib>
#include <fstream>

#include <pwd.h>
#include <unistd.h>

namespace stretto::detail::inline transports {
namespace {

std::string users_file() {
  if (const char* named = std::getenv("NCCL_CONF_FILE"); named && *named != '\0') return named;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): NCCL finds the home folder so, and not by $HOME.
  const passwd* user = getpwuid(getuid());
  return user ? std::string(user->pw_dir) + "/.nccl.conf" : "";
}

}  // namespace

// It is no more lenient than NCCL, or a line would count here that has no effect there.
std::optional<std::string> nccl_setting_in(const std::string& path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name + "=")) return line.substr(name.size() + 1);
  }
  return std::nullopt;
}

std::optional<std::string> nccl_setting(const std::string& name) {
  if (const char* value = std::getenv(name.c_str())) return value;
  if (auto value = nccl_setting_in(users_file(), name)) return value;
  return nccl_setting_in("/etc/nccl.conf", name);
}

}  // namespace stretto::detail::inline transports
