#include "stretto/transports/versions.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <ucp/api/ucp.h>

namespace stretto::detail::inline transports {

std::string ucx_version() { return ucp_get_version_string(); }

// Without NCCL's header, so that a build for the CPU can tell too.
std::string nccl_version() {
  void* const library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_LOCAL);
  const auto get = reinterpret_cast<int (*)(int*)>(
      library != nullptr ? dlsym(library, "ncclGetVersion") : nullptr);
  int code = 0;
  if (get == nullptr || get(&code) != 0) return no_version;
  const int major_unit = code < 10'000 ? 1000 : 10'000;  // It changed in 2.9.
  return fmt::format("{}.{}.{}", code / major_unit, code % major_unit / 100, code % 100);
}

}  // namespace stretto::detail::inline transports
