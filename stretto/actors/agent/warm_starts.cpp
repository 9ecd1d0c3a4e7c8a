#include "stretto/actors/agent/warm_starts.hpp"

#include <csignal>
#include <cstdlib>
#include <regex>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/launch/rendezvous/credentials.hpp"

namespace stretto::detail::inline actors {
namespace {

// NOLINTNEXTLINE(modernize-avoid-c-arrays): a literal with zeros in it has no other length.
constexpr char hook_zip[] =
#include "sitecustomize.inc"
    ;

constexpr Duration between_looks = std::chrono::seconds(1);
/// Some 300 imports. A program with fewer starts quickly as it is.
constexpr off_t least_journal_bytes = 8 << 10;
/// With PyTorch and transformers, a spare takes a quarter of this.
constexpr std::size_t free_bytes_for_a_spare = std::size_t{2} << 30;

bool is_python(const Command& command) {
  static const std::regex form(R"((.*/)?(python[0-9.]*t?|.*\.py))");
  return std::regex_match(command.arguments.front(), form);
}

Descriptor file_in_memory(const char* name) {
  Descriptor file(memfd_create(name, MFD_CLOEXEC), "prepare a warm restart");
  fchmod(file.number(), S_IRUSR | S_IWUSR);
  return file;
}

std::string path_of(const Descriptor& file) {
  return fmt::format("/proc/{}/fd/{}", getpid(), file.number());
}

StartedProcess spawn_with_pipes(const Command& command, const Descriptor& input) {
  Pipe out = make_pipe();
  Pipe err = make_pipe();
  const pid_t id =
      spawn(command, {{input.number(), out.write_end.number(), err.write_end.number()}, SIGKILL});
  return {id, std::move(out.read_end), std::move(err.read_end)};
}

// The pipe holds it all, so a spare that is busy or suspended does not hold the agent up.
bool hand_over(const Descriptor& input, const Command& command) {
  std::string bytes;
  for (const std::string& entry : environment_for(command)) bytes += entry + '\0';
  return fcntl(input.number(), F_SETPIPE_SZ, static_cast<int>(bytes.size())) >= 0 &&
         write_all(input.number(), bytes);
}

}  // namespace

Command WarmStarts::with_hook(Command command, const Descriptor& own, const Descriptor* to_replay) {
  if (hook_.number() < 0) {
    hook_ = file_in_memory("stretto-hook");
    write_all(hook_.number(), {std::data(hook_zip), std::size(hook_zip) - 1});
  }
  auto& variables = command.variables;
  const auto given = variables.find("PYTHONPATH");
  const char* path = given != variables.end() ? given->second.c_str() : std::getenv("PYTHONPATH");
  // An empty entry would be the working folder.
  variables["PYTHONPATH"] = path_of(hook_) + (path && *path ? std::string(":") + path : "");
  variables["STRETTO_JOURNALS"] = path_of(own) + (to_replay ? "," + path_of(*to_replay) : "");
  return command;
}

StartedProcess WarmStarts::start(const Command& command) {
  if (!command.restarts_warm || !is_python(command)) return spawn_with_pipes(command, open_null());
  Slot& slot = slots_[command.variables.at("LOCAL_RANK")];
  std::optional<Spare> spare = std::exchange(slot.spare, std::nullopt);
  const bool is_warm = spare && is_running(spare->process.id) &&
                       hand_over(spare->input, with_hook(command, spare->journal));
  slot.command = command;
  slot.journal = is_warm ? std::move(spare->journal) : file_in_memory("stretto-journal");
  slot.journal_bytes = 0;
  slot.next_look = loop_.call_at(loop_.now() + between_looks, [this, &slot] { look_at(slot); });
  return is_warm ? std::move(spare->process)
                 : spawn_with_pipes(with_hook(command, slot.journal), open_null());
}

// Only a Python that has loaded the hook writes a journal, and so only such a one is started early.
void WarmStarts::look_at(Slot& slot) {
  const off_t bytes = lseek(slot.journal.number(), 0, SEEK_END);
  if (std::exchange(slot.journal_bytes, bytes) != bytes || bytes < least_journal_bytes) {
    slot.next_look = loop_.call_at(loop_.now() + between_looks, [this, &slot] { look_at(slot); });
    return;
  }
  if (free_memory_bytes() < free_bytes_for_a_spare * slots_.size()) return;
  try {
    Spare spare{.journal = file_in_memory("stretto-journal")};
    Command command = with_hook(slot.command, spare.journal, &slot.journal);
    command.variables[credentials_variable] = "/dev/null";  // No import can join the job.
    Pipe input = make_pipe();
    spare.process = spawn_with_pipes(command, input.read_end);
    spare.input = std::move(input.write_end);
    slot.spare = std::move(spare);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next start is then a cold one.
  }
}

std::set<pid_t> WarmStarts::spares() const {
  std::set<pid_t> ids;
  for (const auto& [rank, slot] : slots_) {
    if (slot.spare && is_running(slot.spare->process.id)) ids.insert(slot.spare->process.id);
  }
  return ids;
}

}  // namespace stretto::detail::inline actors
