// Chooses a job's slots among those on offer. Hosts keep their order, and one that is left without
// a slot is dropped. Each function throws UsageError.
#pragma once

#include <string_view>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline launch {

/// `include` and `exclude` are in DeepSpeed's grammar, where "a@b:0,2" is all of a, and slots 0 and
/// 2 of b. Either may be empty. What is excluded is taken from what is included.
std::vector<Host> select_slots(const std::vector<Host>& offered, std::string_view include,
                               std::string_view exclude);

/// The first `ranks` slots.
std::vector<Host> fill_hosts(const std::vector<Host>& offered, int ranks);

}  // namespace stretto::detail::inline launch
