#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/transports/versions.hpp"

namespace stretto::detail::inline launch {

Profile own_profile(Versions libraries, bool uses_gpu) {
  libraries["Stretto"] = stretto_build();
  libraries["UCX"] = ucx_version();
  if (uses_gpu) libraries["NCCL"] = nccl_version();
  return {.versions = std::move(libraries),
          .host = host_name(),
          .machine = machine_identity(),
          .uses_gpu = uses_gpu};
}

}  // namespace stretto::detail::inline launch
