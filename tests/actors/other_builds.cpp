// Makes a process that preloads it see other builds of UCX, NCCL, LibTorch and CUDA, by answering
// in their place when asked for a version.
#include <map>
#include <string>

// NOLINTBEGIN(readability-identifier-naming): the names are those libraries'.
extern "C" const char* ucp_get_version_string() { return "1.17.0"; }

extern "C" int ncclGetVersion(int* code) {
  *code = 22602;
  return 0;
}

namespace caffe2 {

const std::map<std::string, std::string>& GetBuildOptions() {
  static const std::map<std::string, std::string> options{{"TORCH_VERSION", "2.11.0"},
                                                          {"CUDA_VERSION", "12.4"}};
  return options;
}

}  // namespace caffe2
// NOLINTEND(readability-identifier-naming)
