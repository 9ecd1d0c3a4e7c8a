// Plays a profiler, if NVTX_INJECTION64_PATH names this library: it writes each NVTX range to the
// job's folder as it ends, with what made the host wait for the GPU up to then.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <fstream>

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include "tests/gpu/double/control.hpp"
#include "tests/gpu/double/machine.hpp"

namespace stretto::gpu_double {
namespace {

/// By id. The machine's lock guards it.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
auto& names = *new std::vector<std::string>;

nvtxRangeId_t start(const char* name) {
  const Machine::Lock machine;
  names.emplace_back(name);
  return names.size() - 1;
}

void end(nvtxRangeId_t id) {
  const Machine::Lock machine;
  std::ofstream log(fmt::format("{}/profile-{}", std::getenv(folder_variable), getpid()),
                    std::ios::app);
  for (const std::string& wait : std::exchange(machine->host_waits, {}))
    log << "wait: " << wait << '\n';
  log << names.at(id) << '\n';
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  NvtxFunctionTable functions = nullptr;
  unsigned count = 0;
  static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &count);
  *functions[NVTX_CBID_CORE_RangeStartA] = reinterpret_cast<NvtxFunctionPointer>(&start);
  *functions[NVTX_CBID_CORE_RangeEnd] = reinterpret_cast<NvtxFunctionPointer>(&end);
  return 1;
}

}  // namespace stretto::gpu_double
#endif
