// What the launcher notes of a job's course, as lines of JSON.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "stretto/launch/job.hpp"

namespace stretto::detail::inline launch {

struct JobEvent {
  std::string kind;
  /// JSON, as in `"ranks": 2, "step": 7`.
  std::string members;
};

JobEvent fault_event(const Fault& fault, Rank rank, std::int64_t step);
JobEvent failure_event(const JobResult& failure);
JobEvent restart_event(int restarts, const std::vector<Host>& hosts);
JobEvent stop_event(const JobResult& result);
JobEvent save_event(std::int64_t step, const std::filesystem::path& checkpoint);

/// Any bytes as a JSON string, with its quotes.
std::string json_quoted(const std::string& text);
/// The event's line, with the present time.
std::string event_line(const JobEvent& event);

/// Throws UsageError unless the file could be appended to. It creates nothing.
void check_events_file(const std::filesystem::path& file);
/// In one write, so that other processes may append too. False if it cannot, with errno set.
bool append_to(const std::filesystem::path& file, const std::string& line);

}  // namespace stretto::detail::inline launch
