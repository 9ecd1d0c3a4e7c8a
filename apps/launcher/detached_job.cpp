#include "apps/launcher/detached_job.hpp"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <thread>

#include <fcntl.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <sys/stat.h>
#include <unistd.h>

#include "stretto/launch/console/events.hpp"
#include "stretto/launch/hosts/host_command.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

// Hosts may share a home, and a process id means something on one only.
fs::path jobs_folder() {
  const char* state = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  const bool has_state = state != nullptr && state[0] == '/';
  if (!has_state && home == nullptr) throw UsageError("detached jobs need HOME or XDG_STATE_HOME");
  return fs::absolute(has_state ? state : fs::path(home) / ".local/state") / "stretto" /
         host_name();
}

constexpr int hosts_version = 1;

struct flock whole_file(short kind = F_WRLCK) { return {.l_type = kind, .l_whence = SEEK_SET}; }

Json read_hosts(const fs::path& file) {
  Json noted = Json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  if (!noted.is_object() || noted.value("version", 0) != hosts_version)
    refuse(file, "is damaged, or that of a later release");
  return noted;
}

std::optional<int> number_in(const fs::path& file) {
  int number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

std::vector<DetachedJob> DetachedJob::all() {
  std::vector<DetachedJob> jobs;
  std::error_code none;
  for (const fs::directory_entry& entry : fs::directory_iterator(jobs_folder(), none)) {
    if (fs::exists(entry.path() / "lock", none)) jobs.push_back(DetachedJob(entry.path()));
  }
  std::ranges::sort(jobs, {}, [&](const DetachedJob& job) {
    return fs::last_write_time(job.folder_ / "lock", none);
  });
  return jobs;
}

DetachedJob DetachedJob::named(const std::string& name) {
  for (DetachedJob& job : all()) {
    if (job.name() == name) return std::move(job);
  }
  throw UsageError(fmt::format(
      "you have had no job {:?} on this host; `stretto status` lists those that there are", name));
}

DetachedJob DetachedJob::on_this_host(const std::string& name) {
  create_folder_or_refuse(jobs_folder());
  DetachedJob job(jobs_folder() / name);
  if (mkdir(job.folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    refuse(jobs_folder(), "cannot be written: " + last_system_error());
  job.open_file("lock");
  return job;
}

Descriptor DetachedJob::open_file(const char* name) const {
  return {open((folder_ / name).c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0600),
          "keep a detached job's files"};
}

int DetachedJob::start(const std::function<std::optional<int>(const DetachedJob&)>& run) {
  create_folder_or_refuse(jobs_folder());
  std::string pattern = jobs_folder() / "job-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr)
    refuse(jobs_folder(), "cannot be written: " + last_system_error());
  const DetachedJob job(pattern);
  static_cast<void>(std::fflush(nullptr));
  const pid_t launcher = fork();
  if (launcher < 0) throw Error("cannot detach the job: " + last_system_error());
  if (launcher > 0) job.see_off(launcher);
  setsid();
  return job.coordinate([&] { return run(job); }).value_or(1);
}

// Only a coordinator that has been deposed, as one that is suspended may be, can still have the
// lock.
std::optional<int> DetachedJob::coordinate(const Coordinate& run) const {
  if (const std::optional<pid_t> deposed = coordinator(); deposed > 0) kill(*deposed, SIGKILL);
  const Descriptor lock = open_file("lock");
  struct flock held = whole_file();
  for (int tries = 0; fcntl(lock.number(), F_SETLK, &held) != 0; ++tries) {
    constexpr int most_tries = 100;
    if (tries == most_tries) refuse(folder_, "cannot hold a lock: " + last_system_error());
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  const Descriptor output = open_file("output");
  dup2(open_null().number(), STDIN_FILENO);
  dup2(output.number(), STDOUT_FILENO);
  dup2(output.number(), STDERR_FILENO);
  const std::optional<int> status = run();
  if (status) note("exit", std::to_string(*status));
  return status;
}

// This kind of lock passes to a child.
Descriptor DetachedJob::mark_agent() const {
  Descriptor file = open_file("agents");
  struct flock shared = whole_file(F_RDLCK);
  fcntl(file.number(), F_OFD_SETLK, &shared);
  return file;
}

void DetachedJob::note(const char* name, const std::string& text) const {
  const fs::path draft = folder_ / fmt::format("{}.{}", name, getpid());
  if (!append_to(draft, text) || rename(draft.c_str(), (folder_ / name).c_str()) != 0)
    unlink(draft.c_str());
}

void DetachedJob::note_end(int status) const { note("ended", std::to_string(status)); }

void DetachedJob::note_hosts(const JobPlan& plan, const std::vector<Host>& hosts) const {
  Json all = Json::array();
  for (const Host& each : plan.job.is_local() ? std::vector<Host>{} : hosts) {
    const Host host = as_seen_from_here(each, plan.launchers_host);
    const Json entry{{"name", host.name}, {"user", host.user}, {"port", host.port}};
    if (host.access != Access::direct && std::ranges::count(all, entry) == 0) all.push_back(entry);
  }
  const LaunchOptions& options = plan.job.launch_options;
  note("hosts", json_line({{"version", hosts_version},
                           {"rsh", options.remote_shell},
                           {"prefix", options.prefix},
                           {"program", plan.agent.arguments.front()},
                           {"hosts", all}}));
}

std::vector<Host> DetachedJob::other_hosts() const {
  if (!is_taken(folder_ / "hosts")) return {};
  const Json noted = read_hosts(folder_ / "hosts");
  std::vector<Host> hosts;
  for (const Json& each : noted.at("hosts")) {
    hosts.push_back({.name = each.at("name").get<std::string>(),
                     .access = Access::remote_shell,
                     .user = each.at("user").get<std::string>(),
                     .port = each.at("port").get<int>()});
  }
  return hosts;
}

Command DetachedJob::on_host(const Host& host, std::vector<std::string> arguments) const {
  using Words = std::vector<std::string>;
  const Json noted = read_hosts(folder_ / "hosts");
  arguments.insert(arguments.begin(), noted.at("program").get<std::string>());
  return {
      command_on(host, {noted.at("rsh").get<Words>(), noted.at("prefix").get<Words>()}, arguments)};
}

// The launcher has a time limit for starting its agents. This process runs no destructors, since
// what they would release is the launcher's now.
void DetachedJob::see_off(pid_t launcher) const {
  std::optional<Reaped> ended;
  while (!(ended = reap(launcher)) && !is_taken(status_file())) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  if (!ended || (ended->exit.status == 0 && ended->exit.signal == 0)) {
    std::cout << name() << '\n' << std::flush;
    std::_Exit(0);
  }
  std::cerr << std::ifstream(output_file()).rdbuf() << std::flush;
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
  std::_Exit(std::max(ended->exit.status, 1));
}

std::optional<pid_t> DetachedJob::coordinator() const {
  struct flock holder = whole_file();
  if (fcntl(open_file("lock").number(), F_GETLK, &holder) != 0)
    throw Error("cannot look at the job's lock: " + last_system_error());
  return holder.l_type == F_UNLCK ? std::nullopt : std::optional(holder.l_pid);
}

bool DetachedJob::has_agent() const {
  struct flock holder = whole_file();
  return fcntl(open_file("agents").number(), F_OFD_GETLK, &holder) == 0 && holder.l_type != F_UNLCK;
}

std::optional<int> DetachedJob::exit_status() const { return number_in(folder_ / "exit"); }

std::optional<int> DetachedJob::heard_status() const { return number_in(folder_ / "ended"); }

}  // namespace stretto::detail::inline apps
