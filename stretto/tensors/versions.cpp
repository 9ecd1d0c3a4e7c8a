#include "stretto/tensors/versions.hpp"

#include "stretto/tensors/torch_internals.hpp"
#include "stretto/transports/versions.hpp"

namespace stretto::detail::inline tensors {

Versions libtorch_versions() {
  const auto setting = [](const char* name) {
    const std::string value = libtorch_build_setting(name);
    return value.empty() ? no_version : value;
  };
  return {{"LibTorch", setting("TORCH_VERSION")},
          {"CUDA", setting("CUDA_VERSION")},
          {"cuDNN", setting("CUDNN_VERSION")}};
}

}  // namespace stretto::detail::inline tensors
