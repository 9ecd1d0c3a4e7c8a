#include "tests/gpu/double/launch.hpp"

#include <fmt/format.h>

namespace stretto::gpu_double {
namespace {

using Role = Note::Role;

bool answers(const Note& theirs, const Note& own) {
  const bool roles_fit = own.role == Role::collective
                             ? theirs.role == Role::collective
                             : theirs.role != Role::collective && theirs.role != own.role;
  return theirs.communicator == own.communicator && roles_fit;
}

/// Gives one note to the first part that waits for it, if there is such a note.
bool take(std::vector<Note>& inbox, const std::string& peer, std::vector<Launch::Part>& parts) {
  for (Launch::Part& part : parts) {
    if (part.incoming || part.peer != peer) continue;
    const auto answer = std::ranges::find_if(inbox, [&](auto& x) { return answers(x, part.note); });
    if (answer == inbox.end()) continue;
    if (answer->call != part.note.call) {
      reject(fmt::format("calls differ: {} meets {}", part.note.call, answer->call));
    }
    part.incoming = std::move(answer->payload);
    inbox.erase(answer);
    return true;
  }
  return false;
}

// The peer's kernel cannot end before this one has, nor this before the peer's.
[[noreturn]] void reject_deadlock(const Note& theirs, const Note& own) {
  reject(fmt::format("{}: one GPU is in {} and its peer in {}",
                     theirs.communicator == own.communicator
                         ? "calls that wait for each other are not in one group"
                         : "ranks use their communicators in different orders",
                     own.call, theirs.call));
}

}  // namespace

bool Launch::run(Post& post) {
  if (!std::exchange(has_started, true)) {
    std::map<std::string, std::vector<Note>> by_peer;
    for (const Part& part : parts) {
      by_peer[part.peer].emplace_back(part.note).payload.assign(
          reinterpret_cast<const char*>(part.outgoing.data()), part.outgoing.size());
    }
    for (const auto& [peer, notes] : by_peer) post.send(peer, notes);
  }

  for (const Part& open : parts) {
    while (!open.incoming) {
      std::vector<Note>& inbox = post.inbox(open.peer);
      if (inbox.empty()) break;
      if (!take(inbox, open.peer, parts)) reject_deadlock(inbox.front(), open.note);
    }
  }
  if (std::ranges::any_of(parts, [](const Part& part) { return !part.incoming; })) return false;
  for (const auto& ending : endings) ending(parts);
  return true;
}

}  // namespace stretto::gpu_double
