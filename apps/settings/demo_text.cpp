#include "apps/settings/demo_text.hpp"

#include <string>
#include <utility>

namespace stretto::detail::inline apps {

PinnedReader demo_text() {
  std::string text =
#include "demo_text.inc"
      ;
  // Samples start at multiples of their length, so from one copy a model would learn each word at
  // one position only. Copies of an odd length put every word at every position.
  if (text.size() % 2 == 0) text += '\n';
  constexpr int copies = 64;
  std::string repeated;
  for (int copy = 0; copy < copies; ++copy) repeated += text;
  return {"the demo's text", std::move(repeated)};
}

}  // namespace stretto::detail::inline apps
