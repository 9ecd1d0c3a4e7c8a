// How a collective combines the ranks' elements.
#pragma once

namespace stretto {

enum class Reduction { sum, product, min, max };

}  // namespace stretto
