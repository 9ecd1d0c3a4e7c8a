// What this process has to say of itself, to a job or to the doctor.
#pragma once

#include "stretto/actors/profile.hpp"

namespace stretto::detail {

/// `libraries` are those of the layers above. NCCL counts only for a rank that uses a GPU.
Profile own_profile(Versions libraries, bool uses_gpu);

}  // namespace stretto::detail
