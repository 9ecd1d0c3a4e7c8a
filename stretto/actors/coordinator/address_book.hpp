// Keeps each rank's address on the data path, for the ranks that come to ask for it. Entries go by
// node, so a rank never gets the address of one of another generation.
#pragma once

#include <map>

#include "stretto/actors/protocol.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

class AddressBook : public Actor {
 public:
  /// The nodes before this one are gone.
  struct Forget {
    Rank first_node = 0;
  };
  using Accepts = Messages<control::Publish, control::Lookup, Forget>;

  void handle(control::Publish entry) { addresses_[sender()].fulfil(std::move(entry.address)); }
  Future<std::string> handle(control::Lookup query) { return addresses_[query.node].future(); }
  void handle(Forget forget) {
    while (!addresses_.empty() && addresses_.begin()->first < forget.first_node) {
      addresses_.extract(addresses_.begin())
          .mapped()
          .fail(std::make_exception_ptr(Refusal("that rank is gone")));
    }
  }

 private:
  std::map<Rank, Promise<std::string>> addresses_;
};

}  // namespace stretto::detail::inline actors
