// The text that `stretto demo` learns, built into the program from demo_text.txt.
#pragma once

#include "stretto/training/data/samples.hpp"

namespace stretto::detail {

Tokens demo_tokens();

}  // namespace stretto::detail
