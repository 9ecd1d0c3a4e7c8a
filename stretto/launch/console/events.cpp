#include "stretto/launch/console/events.hpp"

#include <cmath>

#include <fcntl.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline launch {

namespace fs = std::filesystem;

namespace {

Json names_of(const std::vector<Host>& hosts) {
  Json names = Json::array();
  for (const Host& host : hosts) names.push_back(host.name);
  return names;
}

}  // namespace

JobEvent make_event(std::string_view kind, const Json& fields) {
  Json event{{"event", kind}, {"time", std::round(unix_time() * 1000) / 1000}};
  event.update(fields);
  return {json_line(event) + '\n'};
}

JobEvent fault_event(const Fault& fault, Rank rank, std::int64_t step) {
  return make_event("fault", {{"fault", fault.spec}, {"rank", rank}, {"step", step}});
}

JobEvent failure_event(const JobResult& failure) {
  return make_event("failure", {{"cause", failure.report}});
}

JobEvent restart_event(int restarts, const std::vector<Host>& hosts) {
  return make_event(
      "restart",
      {{"restarts", restarts}, {"ranks", count_ranks(hosts)}, {"hosts", names_of(hosts)}});
}

JobEvent resize_event(std::int64_t step, const std::vector<Host>& hosts) {
  return make_event("resize",
                    {{"step", step}, {"ranks", count_ranks(hosts)}, {"hosts", names_of(hosts)}});
}

JobEvent replace_event(Rank rank, int restarts) {
  return make_event("replace", {{"rank", rank}, {"restarts", restarts}});
}

JobEvent stop_event(const JobResult& result) {
  return make_event("stop", {{"status", result.status}, {"cause", result.report}});
}

JobEvent save_event(std::int64_t step, const fs::path& checkpoint) {
  const fs::path within_run = checkpoint.parent_path().filename() / checkpoint.filename();
  return make_event("save", {{"step", step}, {"path", within_run.native()}});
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
