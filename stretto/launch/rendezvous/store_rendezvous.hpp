// How ranks learn a RendezvousInfo through a key-value store, such as that of torch.distributed.
//
// Others may read the store, so the job's secret goes to each rank under a key that only it and
// rank 0 know. Whoever can write to the store meanwhile can pose as a rank, unless the ranks have a
// secret of their own, which is mixed in.
//
// The store may hold the entries of earlier jobs. So each answer is under a name that holds the
// asker's public key, which is new each time.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "stretto/launch/rendezvous/external_rank.hpp"
#include "stretto/launch/rendezvous/rendezvous_file.hpp"

namespace stretto::detail::inline launch {

class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  /// It does not wait for the key.
  virtual std::optional<std::string> find(const std::string& key) = 0;
};

// Both throw TimeoutError after the rank's stall timeout. `machine` tells the ranks' hosts apart.

/// For rank 0. Once all ranks have come, it calls `listen`, and gives them what that returns.
void invite_ranks(KeyValueStore& store, const ExternalRank& self, std::uint64_t machine,
                  const std::function<RendezvousInfo(bool is_on_one_host)>& listen);
/// For the other ranks.
RendezvousInfo await_invitation(KeyValueStore& store, const ExternalRank& self,
                                std::uint64_t machine);

}  // namespace stretto::detail::inline launch
