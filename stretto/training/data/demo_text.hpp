// The text that `stretto demo` learns, built into the program from demo_text.txt.
#pragma once

#include "stretto/training/data/tokens.hpp"

namespace stretto::detail {

Tokens demo_tokens();

}  // namespace stretto::detail
