#include "apps/launcher/detached_job.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <thread>

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "stretto/launch/console/events.hpp"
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
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  return fs::absolute(has_state ? state : fs::path(home) / ".local/state") / "stretto" /
         host.data();
}

struct flock whole_file() { return {.l_type = F_WRLCK, .l_whence = SEEK_SET}; }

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
      "you have started no job {:?} on this host; `stretto status` lists those that there are",
      name));
}

int DetachedJob::start(const std::function<int(const DetachedJob&)>& run) {
  create_folder_or_refuse(jobs_folder());
  std::string pattern = jobs_folder() / "job-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr)
    refuse(jobs_folder(), "cannot be written: " + last_system_error());
  const DetachedJob job(pattern);
  const auto create = [](const fs::path& file) {
    return Descriptor(open(file.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600),
                      "keep a detached job's files");
  };
  const Descriptor output = create(job.output_file());
  Descriptor lock = create(job.folder_ / "lock");

  static_cast<void>(std::fflush(nullptr));
  const pid_t launcher = fork();
  if (launcher < 0) throw Error("cannot detach the job: " + last_system_error());
  if (launcher > 0) job.see_off(launcher);

  setsid();
  struct flock held = whole_file();
  if (fcntl(lock.release(), F_SETLK, &held) != 0)
    refuse(job.folder_, "cannot hold a lock: " + last_system_error());
  dup2(open_null().number(), STDIN_FILENO);
  dup2(output.number(), STDOUT_FILENO);
  dup2(output.number(), STDERR_FILENO);
  const int status = run(job);
  append_to(job.folder_ / "exit", std::to_string(status));
  return status;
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

std::optional<pid_t> DetachedJob::launcher() const {
  const Descriptor file(open((folder_ / "lock").c_str(), O_RDONLY | O_CLOEXEC),
                        "look at the job's lock");
  struct flock holder = whole_file();
  if (fcntl(file.number(), F_GETLK, &holder) != 0)
    throw Error("cannot look at the job's lock: " + last_system_error());
  return holder.l_type == F_UNLCK ? std::nullopt : std::optional(holder.l_pid);
}

std::optional<int> DetachedJob::exit_status() const {
  int status = 0;
  return std::ifstream(folder_ / "exit") >> status ? std::optional(status) : std::nullopt;
}

}  // namespace stretto::detail::inline apps
