#include "stretto/tensors/versions.hpp"

#include <caffe2/core/common.h>

#include "stretto/transports/versions.hpp"

namespace stretto::detail::inline tensors {

Versions libtorch_versions() {
  const auto setting = [&settings = caffe2::GetBuildOptions()](const char* name) {
    const auto found = settings.find(name);
    return found == settings.end() || found->second.empty() ? no_version : found->second;
  };
  return {{"LibTorch", setting("TORCH_VERSION")},
          {"CUDA", setting("CUDA_VERSION")},
          {"cuDNN", setting("CUDNN_VERSION")}};
}

}  // namespace stretto::detail::inline tensors
