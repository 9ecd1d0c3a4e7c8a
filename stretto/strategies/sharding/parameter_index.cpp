#include "stretto/strategies/sharding/parameter_index.hpp"

#include <set>

#include <fmt/ranges.h>

#include "stretto/tensors/gather_values.hpp"

namespace stretto::detail {
namespace {

std::vector<Listing> own_listings(const Context& context, const Survey& survey) {
  const std::vector holders{context.mesh.pipeline.rank()};
  std::vector<Listing> listings;
  for (const Parameter& parameter : context.table.parameters) {
    const Flat& flat = context.table.flats[parameter.flat];
    listings.push_back({.info = parameter.info,
                        .type = flat.master_type,
                        .trainable = flat.trainable,
                        .cut = parameter.cut,
                        .block = parameter.block,
                        .names = parameter.names,
                        .holders = holders});
  }
  for (const auto& [name, buffer] : survey.buffers) {
    listings.push_back({.info = {name, buffer.sizes().vec()},
                        .type = buffer.scalar_type(),
                        .is_buffer = true,
                        .block = std::numeric_limits<std::uint64_t>::max(),
                        .names = {name},
                        .holders = holders});
  }
  return listings;
}

}  // namespace

Catalogue::Catalogue(const Context& context, const Survey& survey) {
  std::vector<Listing> all;
  for (auto& of_rank : gather_values(context.mesh.pipeline, own_listings(context, survey))) {
    std::ranges::move(of_rank, std::back_inserter(all));
  }
  std::ranges::stable_sort(all, {}, &Listing::block);
  for (Listing& listing : all) add(std::move(listing));
  check(context, survey);
}

void Catalogue::add(Listing listing) {
  const Index place = places_.try_emplace(listing.info.name, listings_.size()).first->second;
  for (const std::string& name : listing.names) places_.emplace(name, place);
  if (place == listings_.size()) {
    if (listing.names.front() == listing.info.name) return listings_.push_back(std::move(listing));
    throw UsageError(fmt::format("{:?} is tied to {:?}, which is no parameter before it",
                                 listing.names.front(), listing.info.name));
  }

  Listing& first = listings_[place];
  for (const std::string& name : listing.names) {
    if (std::ranges::count(first.names, name) > 0 && !listing.is_buffer) {
      throw UsageError(
          fmt::format("two parameters are named {:?}: give their blocks different names", name));
    }
    first.names.push_back(name);
  }
  if (listing.is_buffer) return;
  if (std::tie(first.info.shape, first.type, first.trainable, first.cut) !=
      std::tie(listing.info.shape, listing.type, listing.trainable, listing.cut)) {
    throw UsageError(fmt::format(
        "{:?} of shape {} cannot be tied to {:?} of shape {}: give both the same shape, type, "
        "requires_grad and split",
        listing.names.front(), listing.info.shape, first.names.front(), first.info.shape));
  }
  first.holders.push_back(listing.holders.front());
}

void Catalogue::check(const Context& context, const Survey& survey) const {
  if (std::ranges::none_of(listings_, &Listing::trainable)) {
    throw UsageError("the model has no parameter to train: are its modules registered?");
  }
  for (const auto& [alias, original] : survey.ties) {
    if (places_.contains(alias)) continue;
    throw UsageError(fmt::format("the blueprint ties {:?}, which no block has", alias));
  }
  std::set<Index> groups;
  for (const ParameterInfo& info : parameters()) groups.insert(group_of(info, context.options));
  for (Index group = 1; group <= context.options.groups.size(); ++group) {
    if (groups.contains(group)) continue;
    throw UsageError(
        fmt::format("parameter group {} matches no parameter that an earlier group has not taken; "
                    "names look like {:?}",
                    group - 1, listings_.front().info.name));
  }
  if (context.mesh.tensor.size() > 1 &&
      std::ranges::none_of(listings_, [](const Listing& each) { return each.cut.has_value(); })) {
    throw UsageError("tensor ranks have nothing to split: use stretto::Linear with a Split");
  }
}

std::vector<ParameterInfo> Catalogue::parameters() const {
  std::vector<ParameterInfo> all;
  for (const Listing& listing : listings_) {
    if (!listing.is_buffer) all.push_back(listing.info);
  }
  return all;
}

const Listing& Catalogue::at(const std::string& name) const {
  if (const auto found = places_.find(name); found != places_.end())
    return listings_[found->second];
  throw UsageError(fmt::format("the model has no parameter or buffer {:?}; names look like {:?}",
                               name, listings_.front().info.name));
}

}  // namespace stretto::detail
