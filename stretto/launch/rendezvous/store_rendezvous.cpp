#include "stretto/launch/rendezvous/store_rendezvous.hpp"

#include <algorithm>
#include <thread>

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/runtime/support/hash.hpp"
#include "stretto/transports/collectives/describe_ranks.hpp"

namespace stretto::detail::inline launch {
namespace {

using PublicKey = KeyAgreement::PublicKey;

constexpr const char* first_rank_key = "stretto/first rank";

struct Arrival {
  PublicKey key{};
  std::uint64_t machine = 0;
};

std::string arrival_key(const PublicKey& first_rank, Rank rank) {
  return fmt::format("stretto/{:016x}/arrival {}", hash_of(first_rank), rank);
}

std::string invitation_key(const PublicKey& rank) {
  return fmt::format("stretto/{:016x}/invitation", hash_of(rank));
}

template <class T>
std::optional<T> find_value(KeyValueStore& store, const std::string& key) {
  std::optional<std::string> bytes = store.find(key);
  if (!bytes) return std::nullopt;
  return wire::decode<T>({.bytes = std::move(*bytes)});
}

/// Hides the secret, or uncovers it again. The pad is used only once, since the keys are.
RendezvousInfo masked(RendezvousInfo info, const Secret& shared, const ExternalRank& self) {
  std::ranges::transform(info.secret, derive_secret(shared, self.secret), info.secret.begin(),
                         std::bit_xor<>());
  return info;
}

/// False if the stall timeout passes first. Large jobs ask less often, to spare the store.
bool poll_until(const ExternalRank& self, const std::function<bool()>& is_done) {
  using std::chrono::milliseconds;
  const Duration longest_pause = milliseconds(std::min(10 + (self.size / 2), 500));
  const TimePoint deadline = later(std::chrono::steady_clock::now(), self.stall_timeout);
  for (Duration pause = milliseconds(1); !is_done(); pause = std::min(2 * pause, longest_pause)) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    embedder().while_waiting();
    std::this_thread::sleep_for(pause);
  }
  return true;
}

[[noreturn]] void give_up_on(const std::string& whom, const ExternalRank& self) {
  throw TimeoutError(fmt::format("rank {} waited {:g} s for {} to join the process group",
                                 self.rank, to_seconds(self.stall_timeout), whom));
}

}  // namespace

void invite_ranks(KeyValueStore& store, const ExternalRank& self, std::uint64_t machine,
                  const std::function<RendezvousInfo(bool)>& listen) {
  const KeyAgreement keys;
  store.set(first_rank_key, wire::encode(keys.public_key()).bytes);
  const auto arrival_of = [&](Rank rank) {
    return find_value<Arrival>(store, arrival_key(keys.public_key(), rank));
  };
  std::vector<Arrival> arrivals;
  Rank next = 1;
  const auto have_all_come = [&] {
    for (; next < self.size; ++next) {
      const std::optional<Arrival> arrival = arrival_of(next);
      if (!arrival) return false;
      arrivals.push_back(*arrival);
    }
    return true;
  };
  if (!poll_until(self, have_all_come)) {
    std::vector<Rank> absent{next};
    while (++next < self.size) {
      if (!arrival_of(next)) absent.push_back(next);
    }
    give_up_on(describe_ranks(absent), self);
  }
  const RendezvousInfo info =
      listen(std::ranges::count(arrivals, machine, &Arrival::machine) == self.size - 1);
  for (const Arrival& arrival : arrivals) {
    store.set(invitation_key(arrival.key),
              wire::encode(masked(info, keys.shared_with(arrival.key), self)).bytes);
  }
}

RendezvousInfo await_invitation(KeyValueStore& store, const ExternalRank& self,
                                std::uint64_t machine) {
  const KeyAgreement keys;
  std::optional<PublicKey> first_rank;
  std::optional<RendezvousInfo> invitation;
  const auto is_invited = [&] {
    invitation = find_value<RendezvousInfo>(store, invitation_key(keys.public_key()));
    if (invitation) return true;
    // The key that was there before may have been that of an earlier job.
    const auto newest = find_value<PublicKey>(store, first_rank_key);
    if (newest && std::exchange(first_rank, newest) != newest) {
      store.set(arrival_key(*newest, self.rank),
                wire::encode(Arrival{keys.public_key(), machine}).bytes);
    }
    return false;
  };
  if (!poll_until(self, is_invited)) {
    give_up_on(first_rank ? "all other ranks" : "rank 0", self);
  }
  return masked(invitation.value(), keys.shared_with(first_rank.value()), self);
}

}  // namespace stretto::detail::inline launch
