// libFuzzer's entry: `fuzzer CORPUS [FLAG...]`, where the corpus's folder is named for a target.
#include <filesystem>
#include <fstream>

#include "stretto/runtime/error.hpp"
#include "tests/fuzz/targets.hpp"

namespace {
const stretto::detail::FuzzTarget* target = nullptr;
}

// NOLINTBEGIN(readability-identifier-naming): libFuzzer chooses these.
extern "C" int LLVMFuzzerInitialize(const int* /*count*/, char*** arguments) {
  const std::filesystem::path corpus = (*arguments)[1];
  target = &stretto::detail::fuzz_targets().at(corpus.filename());
  std::filesystem::create_directories(corpus);
  for (std::size_t index = 0; index < target->seeds.size(); ++index) {
    std::ofstream(corpus / ("seed-" + std::to_string(index)), std::ios::binary)
        << target->seeds[index];
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) try {
  target->parse({data, size});
  return 0;
} catch (const stretto::Error&) {
  return 0;
}
// NOLINTEND(readability-identifier-naming)
