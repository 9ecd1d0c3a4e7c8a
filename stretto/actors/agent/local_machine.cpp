#include "stretto/actors/agent/local_machine.hpp"

#include <cerrno>

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/transports/tcp/interfaces.hpp"

namespace stretto::detail::inline actors {
using namespace control;

LocalMachine::LocalMachine(AsioLoop& loop, Credentials credentials, RegionFiles& regions,
                           std::uint16_t standby_port)
    : loop_(loop),
      credentials_(std::move(credentials)),
      regions_(regions),
      standby_port_(standby_port),
      child_ended_(loop, {SIGCHLD}, [this](int /*number*/) { collect(); }) {
  adopt_orphans();
}

LocalMachine::~LocalMachine() { kill_descendants(); }

HostFacts LocalMachine::facts() const {
  HostFacts facts{.cores = usable_cores(),
                  .address = address_towards(credentials_.star.hub.address),
                  .hub_address = credentials_.star.hub.address,
                  .free_port = free_port(),
                  .variables = own_host_variables(),
                  .standby_port = standby_port_};
  for (const auto& [address, name] : list_interfaces()) facts.interfaces.try_emplace(address, name);
  return facts;
}

void LocalMachine::keep_snapshots(int ranks) {
  ranks > 0 ? regions_.provide(ranks) : regions_.drop();
  if (ranks == 0) starts_.dismiss();
}

Future<Exit> LocalMachine::start(Rank rank, Rank node, const Command& command) {
  Running process{
      .rank = rank,
      .credentials = store_credentials({credentials_.star, node, credentials_.beat_interval})};
  // Unlike an inherited descriptor, this path survives a wrapper that closes them all.
  Command with_credentials = command;
  with_credentials.variables[credentials_variable] =
      fmt::format("/proc/{}/fd/{}", getpid(), process.credentials.number());
  if (std::string regions = regions_.location(); !regions.empty()) {
    with_credentials.variables[regions_variable] = std::move(regions);
  }

  auto [id, out, err] = starts_.start(with_credentials);
  pipes_.try_emplace({rank, Channel::out}, loop_, std::move(out));
  pipes_.try_emplace({rank, Channel::err}, loop_, std::move(err));
  groups_[rank] = id;
  return running_.emplace(id, std::move(process)).first->second.exit.future();
}

Future<std::string> LocalMachine::read(Rank rank, Channel channel) {
  constexpr std::size_t piece_bytes = std::size_t{64} << 10;
  Watched& pipe = pipes_.at({rank, channel});
  while (true) {
    std::string piece(piece_bytes, '\0');
    const ssize_t got = ::read(pipe.number(), piece.data(), piece.size());
    if (got > 0) co_return piece.substr(0, got);
    // After a sweep, whoever still holds the pipe open is no part of the job.
    if (got == 0 || errno != EAGAIN || !groups_.contains(rank)) break;
    co_await pipe.readable();
  }
  pipes_.erase({rank, channel});
  co_return "";
}

bool LocalMachine::is_suspended(Rank rank) const {
  for (const auto& [id, process] : running_) {
    if (process.rank != rank) continue;
    siginfo_t stop{};
    return waitid(P_PID, id, &stop, WSTOPPED | WNOHANG | WNOWAIT) == 0 && stop.si_pid != 0;
  }
  return false;
}

void LocalMachine::signal(int number) {
  for (const auto& [id, process] : running_) ::kill(-id, number);
}

void LocalMachine::kill(Rank rank) {
  if (const auto group = groups_.extract(rank)) ::kill(-group.mapped(), SIGKILL);
  for (auto& [source, pipe] : pipes_) {
    if (source.first == rank) pipe.wake();
  }
}

void LocalMachine::sweep() {
  signal(SIGKILL);
  // Briefly, since the agent's heartbeats wait meanwhile. It sweeps again until all have gone.
  kill_descendants(std::chrono::milliseconds(200), starts_.spares());
  for (const auto& [id, process] : std::exchange(running_, {})) {
    process.exit.fulfil({.signal = SIGKILL});
  }
  groups_.clear();
  for (auto& [source, pipe] : pipes_) pipe.wake();
}

bool LocalMachine::is_empty() const { return !has_children(starts_.spares()); }

void LocalMachine::collect() {
  while (const std::optional<Reaped> child = reap(-1)) {
    if (auto ended = running_.extract(child->process)) ended.mapped().exit.fulfil(child->exit);
  }
}

}  // namespace stretto::detail::inline actors
