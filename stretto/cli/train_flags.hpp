// The flags that fill a TrainSettings. They only parse: what a value may be is check_values' job.
#pragma once

#include "stretto/training/run/settings.hpp"

namespace CLI {
class App;
}

namespace stretto::detail {

/// `settings` must outlive the parse. What it holds now are the defaults, and a count that is 0 or
/// a model that is empty must be given.
void add_train_flags(CLI::App& command, TrainSettings& settings);

}  // namespace stretto::detail
