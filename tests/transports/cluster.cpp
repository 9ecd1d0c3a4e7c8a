#include "tests/transports/cluster.hpp"

#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "stretto/transports/ucx/ucx_fabric.hpp"

namespace stretto::detail {

void Inbox::receive(Rank from, Packet packet) {
  packets.emplace_back(from, std::move(packet));
  std::exchange(arrival, {}).fulfil();
}

void Inbox::lose(Rank peer, const std::string& /*reason*/) { lost.fulfil(peer); }

Future<> Inbox::holds(std::size_t count) {
  while (packets.size() < count) co_await arrival.future();
}

Group Member::everyone(Lane lane) const {
  Group group{std::vector<Rank>(size), lane};
  std::iota(group.members.begin(), group.members.end(), 0);
  return group;
}

class Cluster::Addresses final : public Directory {
 public:
  explicit Addresses(Cluster& cluster) : cluster_(cluster) {}

  void publish(std::string address) override { own_.fulfil(std::move(address)); }
  Future<std::string> lookup(Rank rank) override {
    return cluster_.directories_.at(rank)->own_.future();
  }

 private:
  Cluster& cluster_;
  Promise<std::string> own_;
};

Cluster::Cluster(Network network, int size, const ClusterOptions& options) {
  if (network == Network::simulated || network == Network::simulated_unbuffered) {
    simulation_ = std::make_unique<Simulation>(
        options.seed, size, SimulationOptions{.buffer_sends = network == Network::simulated});
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet.
  network == Network::tcp ? setenv("UCX_TLS", "tcp", 1) : unsetenv("UCX_TLS");
  for (Rank rank = 0; rank < size; ++rank) {
    Loop& loop = simulation_ ? simulation_->loop(rank) : loops_.emplace_back();
    Member& member = *members_.emplace_back(std::make_unique<Member>(loop, rank, size));
    if (!simulation_) {
      Directory& directory = *directories_.emplace_back(std::make_unique<Addresses>(*this));
      member.own_fabric = make_ucx_fabric(loops_.back(), directory, {.rank = rank, .size = size});
    }
    member.fabric = simulation_ ? &simulation_->fabric(rank) : member.own_fabric.get();
    if (options.fabric_only) {
      member.fabric->attach(&member.inbox);
      continue;
    }
    member.system = std::make_unique<System>(loop, member.fabric, rank, size);
    member.device = options.make_device(rank);
    member.collectives =
        options.make_collectives({loop, *member.system, *member.fabric, *member.device,
                                  member.timeline, rank, size, options.stall_timeout});
  }
  for (AsioLoop& loop : loops_) loop.start("test-rank");
}

Cluster::~Cluster() {
  for (AsioLoop& loop : loops_) loop.stop();
}

Future<> Cluster::start(Rank rank, Program program) {
  Member& member = *members_.at(rank);
  return member.scope.submit([&member, program = std::move(program)] { return program(member); });
}

std::string Cluster::wait(const Future<>& future) {
  try {
    simulation_ ? simulation_->run_until(future) : future.get();
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

std::vector<std::string> Cluster::attempt(const Program& program) {
  std::vector<Future<>> programs;
  programs.reserve(members_.size());
  for (const auto& member : members_) programs.push_back(start(member->rank, program));
  std::vector<std::string> errors;
  errors.reserve(programs.size());
  for (const Future<>& future : programs) errors.push_back(wait(future));
  return errors;
}

void Cluster::run(const Program& program) { EXPECT_THAT(attempt(program), testing::Each("")); }

void Cluster::kill(Rank rank) {
  if (simulation_) return simulation_->kill(rank);
  loops_.at(rank).stop();
  members_.at(rank).reset();
}

Buffer pattern(std::size_t bytes, std::uint64_t seed) {
  const Buffer buffer = Buffer::allocate(bytes);
  for (std::size_t i = 0; i < bytes; ++i) {
    buffer.data[i] = static_cast<std::byte>(((i + (seed << 32) + 1) * 0x9e3779b97f4a7c15U) >> 56);
  }
  return buffer;
}

bool same_bytes(const Buffer& one, const Buffer& other) {
  return one.bytes == other.bytes &&
         (one.bytes == 0 || std::memcmp(one.data, other.data, one.bytes) == 0);
}

void PrintTo(Network network, std::ostream* out) {
  constexpr std::array names{"simulated", "simulated_unbuffered", "shared_memory", "tcp"};
  *out << names.at(static_cast<std::size_t>(network));
}

}  // namespace stretto::detail
