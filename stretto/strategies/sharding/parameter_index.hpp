// The whole model's parameters and buffers by name, and the pipeline ranks that hold each. A rank's
// parameter table has only its own stages; the catalogue is the same on every rank.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "stretto/strategies/model/module_scan.hpp"
#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail {

struct Listing {
  ParameterInfo info;
  /// That of its master.
  at::ScalarType type = at::kFloat;
  bool is_buffer = false;
  bool trainable = false;
  std::optional<Cut> cut;
  /// The first block that has it.
  std::uint64_t block = 0;
  /// As the modules have them.
  std::vector<std::string> names;
  /// Several if it is tied across stages. The first speaks for all.
  std::vector<Rank> holders;
};

class Catalogue {
 public:
  /// Every pipeline rank calls it, once its table is complete.
  Catalogue(const Context& context, const Survey& survey);

  /// In the model's order.
  const std::vector<Listing>& listings() const { return listings_; }
  std::vector<ParameterInfo> parameters() const;
  /// Throws UsageError if there is none.
  const Listing& at(const std::string& name) const;

 private:
  void add(Listing listing);
  void check(const Context& context, const Survey& survey) const;

  std::vector<Listing> listings_;
  std::map<std::string, Index> places_;
};

}  // namespace stretto::detail
