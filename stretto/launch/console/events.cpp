#include "stretto/launch/console/events.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline launch {

namespace fs = std::filesystem;

JobEvent fault_event(const Fault& fault, Rank rank, std::int64_t step) {
  return {"fault", fmt::format(R"("fault": {}, "rank": {}, "step": {})", json_quoted(fault.spec),
                               rank, step)};
}

JobEvent failure_event(const JobResult& failure) {
  return {"failure", R"("cause": )" + json_quoted(failure.report)};
}

JobEvent restart_event(int restarts, const std::vector<Host>& hosts) {
  std::vector<std::string> names;
  names.reserve(hosts.size());
  for (const Host& host : hosts) names.push_back(json_quoted(host.name));
  return {"restart", fmt::format(R"("restarts": {}, "ranks": {}, "hosts": [{}])", restarts,
                                 count_ranks(hosts), fmt::join(names, ", "))};
}

JobEvent stop_event(const JobResult& result) {
  return {"stop",
          fmt::format(R"("status": {}, "cause": {})", result.status, json_quoted(result.report))};
}

JobEvent save_event(std::int64_t step, const fs::path& checkpoint) {
  const fs::path within_run = checkpoint.parent_path().filename() / checkpoint.filename();
  return {"save", fmt::format(R"("step": {}, "path": {})", step, json_quoted(within_run))};
}

std::string json_quoted(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string event_line(const JobEvent& event) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  return fmt::format(R"({{"event": "{}", "time": {:.3f}, {}}})", event.kind, now.count(),
                     event.members) +
         "\n";
}

void check_events_file(const fs::path& file) {
  std::error_code ignored;
  const fs::path whole = fs::absolute(file);
  fs::path existing = whole;
  while (!fs::exists(existing, ignored)) existing = existing.parent_path();
  std::string why;
  if (fs::is_directory(existing, ignored) == (existing == whole) || !whole.has_filename()) {
    why = existing == whole || !whole.has_filename() ? "it is a folder" : "it is not in a folder";
  } else if (access(existing.c_str(), W_OK) != 0) {
    why = last_system_error();
  }
  if (!why.empty()) throw UsageError(fmt::format("cannot write {:?}: {}", file.string(), why));
}

bool append_to(const fs::path& file, const std::string& line) {
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  const Descriptor output(open(file.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  return output.number() >= 0 && write_all(output.number(), line);
}

}  // namespace stretto::detail::inline launch
