// The text that `stretto demo` learns, built into the program from demo_text.txt.
#pragma once

#include "stretto/training/data/pinned_file.hpp"

namespace stretto::detail::inline apps {

PinnedReader demo_text();

}  // namespace stretto::detail::inline apps
