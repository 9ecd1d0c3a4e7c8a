// The fixture of the tests that every back end of the collectives passes.
#pragma once

#include "tests/transports/cluster.hpp"

namespace stretto::detail {

struct Venue {
  // NOLINTNEXTLINE(google-explicit-constructor): GoogleTest converts to it.
  Venue(Network network, ClusterOptions options = {})
      : network(network), options(std::move(options)) {}

  Network network;
  ClusterOptions options;
};

inline void PrintTo(const Venue& venue, std::ostream* out) { PrintTo(venue.network, out); }

class CollectivesContract : public testing::TestWithParam<Venue> {
 protected:
  static Cluster cluster_of(int size) { return {GetParam().network, size, GetParam().options}; }
};

}  // namespace stretto::detail
