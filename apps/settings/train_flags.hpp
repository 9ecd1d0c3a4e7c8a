// The flags that fill a TrainSettings. They only parse: what a value may be is check_values' job.
#pragma once

#include <set>

#include "apps/settings/settings.hpp"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace stretto::detail::inline apps {

/// `settings` must outlive the parse. What it holds now are the defaults, and a count that is 0 or
/// a model that is empty must be given.
void add_train_flags(CLI::App& command, TrainSettings& settings);

/// The same, but leaves `command` with only --help and the flags in `kept`, none of them required.
void borrow_train_flags(CLI::App& command, TrainSettings& settings,
                        const std::set<std::string>& kept);

/// A flag of another command, for a whole number from 1 to `most`.
CLI::Option* add_count_flag(CLI::App& command, const std::string& flag, std::int64_t& value,
                            std::int64_t most, const std::string& help);

}  // namespace stretto::detail::inline apps
