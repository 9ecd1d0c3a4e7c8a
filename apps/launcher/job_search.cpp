#include "apps/launcher/job_search.hpp"

#include <algorithm>
#include <csignal>
#include <list>
#include <sstream>
#include <thread>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stretto/launch/process/children.hpp"

namespace stretto::detail::inline apps {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::string_view opening = "stretto sighting ";
constexpr Duration answer_timeout = 8s;
constexpr Duration between_looks = 10ms;
constexpr std::size_t most_questions_at_once = 32;
constexpr std::size_t most_answer_bytes = 64 << 10;

/// A command on another host, which is ended with this object.
class Remote {
 public:
  Remote(const Command& command, int out, int err)
      : process_(spawn(command, {{open_null().number(), out, err}, SIGKILL})) {}
  ~Remote() {
    kill(-process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
  Remote(const Remote&) = delete;
  Remote& operator=(const Remote&) = delete;

  bool has_ended() const { return !is_running(process_); }

 private:
  pid_t process_;
};

struct Question {
  Question(const DetachedJob& job, const Host& host)
      : host(host),
        remote(job.on_host(host, {"status", "--probe", job.name()}), pipe.write_end.number(),
               open_null().number()) {
    fcntl(pipe.read_end.number(), F_SETFL, O_NONBLOCK);
  }

  /// Login scripts may have printed before it.
  Sighting answer() const {
    std::string text(most_answer_bytes, '\0');
    text.resize(std::max<ssize_t>(read(pipe.read_end.number(), text.data(), text.size()), 0));
    const std::size_t start = text.rfind(opening);
    if (start == text.npos) return {};
    std::istringstream fields(text.substr(start + opening.size()));
    int kind = 0;
    int status = 0;
    fields >> kind;
    return {static_cast<Sighting::Kind>(kind),
            fields >> status ? std::optional(status) : std::nullopt, host};
  }

  Host host;
  Pipe pipe = make_pipe();
  Remote remote;
  Clock::time_point deadline = Clock::now() + answer_timeout;
};

Sighting ask(const DetachedJob& job, const std::vector<Host>& hosts, Sighting best) {
  std::list<Question> open;
  for (auto next = hosts.begin(); !best.is_at_source() && (next != hosts.end() || !open.empty());) {
    for (; next != hosts.end() && open.size() < most_questions_at_once; ++next)
      open.emplace_back(job, *next);
    std::this_thread::sleep_for(between_looks);
    open.remove_if([&](const Question& each) {
      if (!each.remote.has_ended()) return Clock::now() > each.deadline;
      if (Sighting seen = each.answer(); seen.kind > best.kind) best = std::move(seen);
      return true;
    });
  }
  return best;
}

}  // namespace

// A coordinator writes the status before it lets go of the lock, and so is looked for first.
Sighting Sighting::here(const DetachedJob& job) {
  if (job.coordinator()) return {Kind::coordinator};
  if (const auto status = job.exit_status()) return {Kind::saw_end, status};
  const bool has_agent = job.has_agent();
  if (const auto status = job.heard_status()) return {Kind::heard_of_end, status};
  return {has_agent ? Kind::agent : Kind::nothing};
}

std::string Sighting::line() const {
  return fmt::format("{}{} {}\n", opening, static_cast<int>(kind),
                     status ? std::to_string(*status) : "");
}

Sighting search_for(const DetachedJob& job) {
  return ask(job, job.other_hosts(), Sighting::here(job));
}

// ssh would wait for ever on a host that has lost its power.
void forward(const DetachedJob& job, const Host& host, const std::string& command) {
  const Remote remote(job.on_host(host, {command, "--here", job.name()}), STDOUT_FILENO,
                      STDERR_FILENO);
  for (auto next_check = Clock::now() + answer_timeout; !remote.has_ended();) {
    std::this_thread::sleep_for(between_looks);
    if (Clock::now() < next_check) continue;
    if (!ask(job, {host}, {}).is_at_source()) return;
    next_check = Clock::now() + (2 * answer_timeout);
  }
}

}  // namespace stretto::detail::inline apps
