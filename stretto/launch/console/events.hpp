// The lines of a job's events file: one JSON object for each fault, failure, restart, save or stop.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "stretto/launch/job.hpp"
#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline launch {

struct JobEvent {
  /// Has the keys "event" and "time", then the event's own, and ends with a newline.
  std::string line;
};

/// An event that happens now. `fields` is an object.
JobEvent make_event(std::string_view kind, const Json& fields);

JobEvent fault_event(const Fault& fault, Rank rank, std::int64_t step);
JobEvent failure_event(const JobResult& failure);
JobEvent restart_event(int restarts, const std::vector<Host>& hosts);
JobEvent resize_event(std::int64_t step, const std::vector<Host>& hosts);
/// An independent rank starts again.
JobEvent replace_event(Rank rank, int restarts);
JobEvent stop_event(const JobResult& result);
JobEvent save_event(std::int64_t step, const std::filesystem::path& checkpoint);

/// Throws UsageError unless the file could be appended to. It creates nothing.
void check_events_file(const std::filesystem::path& file);
/// Uses one write, so that other processes may append too. Returns false on failure, with errno
/// set.
bool append_to(const std::filesystem::path& file, const std::string& line);

}  // namespace stretto::detail::inline launch
