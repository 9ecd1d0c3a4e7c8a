#include "stretto/transports/cuda/nvrtc.hpp"

#include <filesystem>

#include <dlfcn.h>
#include <fmt/format.h>

namespace stretto::detail::inline transports {
namespace {

namespace fs = std::filesystem;

/// Empty if no library has the symbol.
fs::path file_with(void* library, const char* symbol) {
  Dl_info place{};
  const void* address = dlsym(library, symbol);
  return address != nullptr && dladdr(address, &place) != 0 ? place.dli_fname : "";
}

/// Without NVRTC's header, so that the build needs none. Each of its functions returns 0 for
/// success.
template <class... Arguments>
bool call(void* nvrtc, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(nvrtc, name));
  return function != nullptr && function(arguments...) == 0;
}

bool compiles(void* nvrtc) {
  void* program = nullptr;
  const char* const* none = nullptr;
  if (!call(nvrtc, "nvrtcCreateProgram", &program, "__global__ void trial() {}", "trial.cu", 0,
            none, none)) {
    return false;
  }
  const bool has_compiled = call(nvrtc, "nvrtcCompileProgram", program, 0, none);
  call(nvrtc, "nvrtcDestroyProgram", &program);
  return has_compiled;
}

}  // namespace

std::optional<std::string> load_nvrtc() {
  const fs::path runtime = file_with(RTLD_DEFAULT, "cudaRuntimeGetVersion");
  if (runtime.empty()) return std::nullopt;
  const std::string name = "libnvrtc.so" + runtime.extension().native();
  void* nvrtc = dlopen((runtime.parent_path() / name).c_str(), RTLD_LAZY);
  if (nvrtc == nullptr) nvrtc = dlopen(name.c_str(), RTLD_LAZY);
  int major = 0;
  int minor = 0;
  if (nvrtc == nullptr || !call(nvrtc, "nvrtcVersion", &major, &minor)) return std::nullopt;

  const std::string version = fmt::format("{}.{}", major, minor);
  const fs::path folder = file_with(nvrtc, "nvrtcVersion").parent_path();
  dlopen((folder / ("libnvrtc-builtins.so." + version)).c_str(), RTLD_LAZY);
  return compiles(nvrtc) ? std::optional(version) : std::nullopt;
}

}  // namespace stretto::detail::inline transports
