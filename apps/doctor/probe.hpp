// The two things that `stretto-probe` does on the doctor's behalf.
#pragma once

#include <filesystem>

#include "apps/doctor/facts.hpp"

namespace stretto::detail::inline apps {

/// `marker` is a file that the doctor has just made on its own host. If it is visible here, its
/// folder is shared.
Facts probe_host(const std::filesystem::path& working_folder, const std::filesystem::path& marker);

/// Joins the job, and prints the facts of this rank's link to the next. Returns the exit status.
int probe_links();

}  // namespace stretto::detail::inline apps
