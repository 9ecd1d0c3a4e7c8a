#include "stretto/launch/process/children.hpp"

#include <cerrno>
#include <charconv>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

namespace stretto::detail::inline launch {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

Descriptor open_folder(const std::string& path) {
  if (path.empty()) return {};
  const int folder = open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) {
    throw UsageError(
        fmt::format("cannot enter the working folder {:?}: {}", path, last_system_error()));
  }
  return Descriptor(folder);
}

// Runs between fork and exec, so it allocates nothing. Returns only if it fails.
void exec_in_child(char** arguments, char** variables, int folder, SpawnOptions options,
                   pid_t parent) {
  setsid();
  prctl(PR_SET_PDEATHSIG, options.orphan_signal);
  if (getppid() != parent || (folder >= 0 && fchdir(folder) != 0)) return;
  // Move the streams above 2 first. If a standard stream was closed, one of them may have its
  // number.
  for (int& stream : options.streams) stream = fcntl(stream, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  for (int target = 0; target <= STDERR_FILENO; ++target) dup2(options.streams[target], target);
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int number : options.muted) {
    std::signal(number, SIG_IGN);
    sigaddset(&blocked, number);
  }
  pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
  environ = variables;  // The search for the program follows the command's own PATH.
  execvp(arguments[0], arguments);
}

// Calls `visit` with each name in the folder that is `prefix`, a process id, and `suffix`.
void for_each_process_file(const fs::path& folder, std::string_view prefix, std::string_view suffix,
                           const std::function<void(const fs::path&, pid_t)>& visit) {
  std::error_code error;
  for (fs::directory_iterator next(folder, error), end; !error && next != end;
       next.increment(error)) {
    const std::string name = next->path().filename();
    if (!name.starts_with(prefix)) continue;
    pid_t process = 0;
    const char* last = name.data() + name.size();
    const char* rest = std::from_chars(name.data() + prefix.size(), last, process).ptr;
    if (process > 0 && std::string_view(rest, last) == suffix) visit(next->path(), process);
  }
}

// This scans all of /proc, since not every kernel has /proc/PID/task/TID/children.
std::vector<pid_t> children_but(const std::set<pid_t>& spared) {
  std::vector<pid_t> children;
  for_each_process_file("/proc", "", "", [&](const fs::path& folder, pid_t process) {
    std::ostringstream file;
    file << std::ifstream(folder / "stat").rdbuf();
    const std::string stat = file.str();
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));  // The name may hold anything.
    char state = 0;
    pid_t parent = 0;
    if (fields >> state >> parent && parent == getpid() && !spared.contains(process))
      children.push_back(process);
  });
  return children;
}

// OpenMP registers each process in a file, which it removes only on an orderly exit.
void remove_openmp_files() {
  for_each_process_file("/dev/shm", "__KMP_REGISTERED_LIB_", fmt::format("_{}", getuid()),
                        [](const fs::path& file, pid_t process) {
                          if (kill(process, 0) != 0 && errno == ESRCH) unlink(file.c_str());
                        });
}

// UCX marks each of its segments for removal just after making it, and may be killed in between.
void remove_segments_of(pid_t process) {
  std::ifstream table("/proc/sysvipc/shm");
  for (std::string line; std::getline(table, line);) {
    key_t key = 0;
    int id = 0;
    shmid_ds segment{};
    if (std::istringstream(line) >> key >> id && key == IPC_PRIVATE &&
        shmctl(id, IPC_STAT, &segment) == 0 && segment.shm_cpid == process &&
        segment.shm_nattch == 0 && segment.shm_perm.cuid == geteuid()) {
      shmctl(id, IPC_RMID, nullptr);
    }
  }
}

}  // namespace

std::vector<std::string> environment_for(const Command& command) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!command.variables.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : command.variables) {
    entries.push_back(fmt::format("{}={}", name, value));
  }
  return entries;
}

Pipe make_pipe() {
  std::array<int, 2> ends{-1, -1};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("cannot make a pipe: " + last_system_error());
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Descriptor open_null() { return {open("/dev/null", O_RDWR | O_CLOEXEC), "open /dev/null"}; }

// Boost.Process does not fit here. Its launcher closes every descriptor that the user has passed
// on, and its exec neither runs a script that lacks "#!" nor searches PATH as execvp does. A hook
// would have to do all of exec_in_child(), and conda-forge's build of it also loads 40 MB of ICU.
pid_t spawn(const Command& command, const SpawnOptions& options) {
  std::vector<std::string> arguments = command.arguments;
  std::vector<std::string> variables = environment_for(command);
  std::vector<char*> argv = pointers_to(arguments);
  std::vector<char*> envp = pointers_to(variables);
  const Descriptor folder = open_folder(command.folder);
  Pipe failure = make_pipe();  // A successful exec closes it with nothing written.

  const pid_t parent = getpid();
  // A signal handler that ran in the child would tell this process's loop of the signal.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  const pid_t child = fork();
  if (child != 0) pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (child < 0) throw Error("cannot start a process: " + last_system_error());
  if (child == 0) {
    exec_in_child(argv.data(), envp.data(), folder.number(), options, parent);
    const int cause = errno;
    write_all(failure.write_end.number(), {reinterpret_cast<const char*>(&cause), sizeof cause});
    _exit(1);
  }
  failure.write_end = {};
  int cause = 0;
  if (TEMP_FAILURE_RETRY(read(failure.read_end.number(), &cause, sizeof cause)) <= 0) return child;
  waitpid(child, nullptr, 0);
  throw UsageError(fmt::format("cannot run {:?}: {}", arguments.front(),
                               std::generic_category().message(cause)));
}

void replace_process(const Command& command) {
  std::vector<std::string> arguments = command.arguments;
  std::vector<std::string> variables = environment_for(command);
  execve(arguments.front().c_str(), pointers_to(arguments).data(), pointers_to(variables).data());
  throw UsageError(fmt::format("cannot run {:?}: {}", arguments.front(), last_system_error()));
}

std::optional<Reaped> reap(pid_t process) {
  int status = 0;
  const pid_t ended = waitpid(process, &status, WNOHANG);
  if (ended <= 0) return std::nullopt;
  if (!WIFSIGNALED(status)) return Reaped{ended, {.status = WEXITSTATUS(status)}};
  remove_segments_of(ended);
  return Reaped{ended, {.signal = WTERMSIG(status)}};
}

bool has_children(const std::set<pid_t>& spared) {
  siginfo_t ended{};
  return waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 &&
         (spared.empty() || !children_but(spared).empty());
}

bool is_running(pid_t child) {
  siginfo_t ended{};
  return waitid(P_PID, child, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid == 0;
}

void adopt_orphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

// A child's id cannot be reused before it is reaped, so this never kills an unrelated process. Each
// round orphans the children of those that it kills, and the next round kills them.
void kill_descendants(Duration patience, const std::set<pid_t>& spared) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (Duration pause = 1ms; has_children(spared) && std::chrono::steady_clock::now() < deadline;
       pause = std::min<Duration>(pause * 2, 20ms)) {
    for (const pid_t child : children_but(spared)) kill(child, SIGKILL);
    std::this_thread::sleep_for(pause);
    while (reap(-1)) {
    }
  }
  remove_openmp_files();
}

}  // namespace stretto::detail::inline launch
