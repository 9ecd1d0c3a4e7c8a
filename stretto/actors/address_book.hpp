// Keeps each rank's address on the data path, for the ranks that come to ask for it.
#pragma once

#include <map>

#include "stretto/actors/protocol.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail {

class AddressBook : public Actor {
 public:
  using Accepts = control::ToAddressBook;

  void handle(control::Publish entry) { addresses_[entry.rank].fulfil(std::move(entry.address)); }
  Future<std::string> handle(control::Lookup query) { return addresses_[query.rank].future(); }

 private:
  std::map<Rank, Promise<std::string>> addresses_;
};

}  // namespace stretto::detail
