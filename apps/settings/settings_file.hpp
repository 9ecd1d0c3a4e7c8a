// A run's settings.toml: all that it was started with, in the form that --config reads.
#pragma once

#include <filesystem>

#include "apps/settings/settings.hpp"

namespace stretto::detail::inline apps {

/// Nothing unless a run has written it.
std::optional<std::filesystem::path> find_settings_file(const std::filesystem::path& run);

/// Throws a UsageError if the run's folder has a file of that name which no run wrote.
void check_settings_file(const std::filesystem::path& run);

/// Takes the place of an earlier one. Does nothing without `settings.out`, and only warns if it
/// cannot be written.
void save_settings_file(const TrainSettings& settings, int ranks);

/// Throws a UsageError if `config` is a run's own file, and `out` is not the folder that it lies
/// in.
void check_not_moved(const std::filesystem::path& config, const std::filesystem::path& out);

}  // namespace stretto::detail::inline apps
