#include "stretto/strategies/model/parameter_table.hpp"

#include <algorithm>
#include <ranges>

#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline strategies {
namespace {

// The fused optimizers' last bits depend on where a tensor is cut, unless offsets and cuts are
// multiples of this many elements.
constexpr std::int64_t alignment = 64;

std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

FlatParameter kind_of_flat(const Parameter& parameter, Precision precision) {
  const at::Tensor& tensor = parameter.handles.front();
  const at::ScalarType own = tensor.scalar_type();
  if (tensor.layout() != at::kStrided || (tensor.requires_grad() && !tensor.is_floating_point())) {
    throw UsageError(fmt::format("parameter {:?} is sparse or complex: store it as dense floats",
                                 parameter.info.name));
  }
  const bool converts =
      tensor.is_floating_point() && precision != Precision::fp32 && !parameter.keeps_type;
  return {.unit = parameter.unit,
          .trainable = tensor.requires_grad(),
          .is_split = parameter.shard_spec.has_value(),
          .compute_type = converts ? type_of(precision) : own,
          .master_type = tensor.requires_grad() ? at::promote_types(own, at::kFloat) : own};
}

std::vector<std::int64_t> own_shape(const Parameter& parameter, TensorPlace place) {
  std::vector<std::int64_t> shape = parameter.info.shape;
  if (!parameter.shard_spec) return shape;
  const auto [dimension, parts, head_size] = *parameter.shard_spec;
  const std::int64_t runs = shape[dimension] / parts / head_size;
  if (runs < place.size || (head_size > 1 && runs % place.size != 0)) {
    throw UsageError(fmt::format("{} tensor ranks cannot share the {} {} of {:?}", place.size, runs,
                                 head_size > 1 ? "heads" : "features", parameter.info.name));
  }
  shape[dimension] = parts * place.share_of(shape[dimension] / parts).count;
  return shape;
}

}  // namespace

Index group_of(const ParameterInfo& info, const EngineOptions& options) {
  const auto group = std::ranges::find_if(options.groups, [&](const ParameterGroup& each) {
    return each.matches && each.matches(info);
  });
  return group == options.groups.end() ? 0 : group - options.groups.begin() + 1;
}

at::ScalarType type_of(Precision precision) {
  if (precision == Precision::fp32) return at::kFloat;
  return precision == Precision::bf16 ? at::kBFloat16 : at::kHalf;
}

ParameterTable::ParameterTable(const DataGroups& data_groups, TensorPlace place,
                               const EngineOptions& options)
    : place(place),
      expert_groups(DataGroups::of_experts(data_groups, options)),
      units(1),
      data_groups_(data_groups),
      options_(options) {}

Index ParameterTable::add_unit(std::string name, std::uint64_t key, Index enclosing) {
  units[enclosing].is_innermost = false;
  units.push_back({.name = std::move(name), .key = key});
  return units.size() - 1;
}

void ParameterTable::add_name(const std::string& name, Index parameter) {
  if (!names_.emplace(name, parameter).second) {
    throw UsageError(
        fmt::format("two parameters are named {:?}: give their blocks different names", name));
  }
}

Index ParameterTable::choose_flat(const Parameter& parameter, Index first_open) {
  FlatParameter wanted = kind_of_flat(parameter, options_.precision);
  wanted.groups = &groups_of(parameter);
  std::vector<Index>& of_unit = units[parameter.unit].flats;
  for (const Index index : std::views::reverse(of_unit)) {
    const FlatParameter& flat = flats[index];
    if (index < first_open || parameter.is_tied) break;
    if (parameters[flat.parameters.front()].is_tied || flat.is_split != wanted.is_split) continue;
    if (flat.trainable != wanted.trainable || flat.compute_type != wanted.compute_type ||
        flat.master_type != wanted.master_type || flat.groups != wanted.groups) {
      continue;
    }
    const auto bytes = (flat.count + parameter.range.count) * c10::elementSize(flat.master_type);
    if (parameter.unit != root_unit || bytes <= options_.bucket_bytes) return index;
    break;
  }
  wanted.label = parameter.unit == root_unit ? parameter.info.name : units[parameter.unit].name;
  if (parameter.unit != root_unit && !of_unit.empty()) {
    wanted.label += fmt::format(" (part {})", of_unit.size() + 1);
  }
  of_unit.push_back(flats.size());
  flats.push_back(std::move(wanted));
  return flats.size() - 1;
}

void ParameterTable::add_parameters(std::vector<Parameter> added) {
  const Index first_new = flats.size();
  for (Parameter& parameter : added) {
    add_name(parameter.info.name, parameters.size());
    for (const std::string& name : parameter.names) {
      if (name != parameter.info.name) add_name(name, parameters.size());
    }
    parameter.group = group_of(parameter.info, options_);
    parameter.shape = own_shape(parameter, place);
    if (parameter.is_expert) parameter.shape.front() /= expert_groups.experts.size;
    parameter.range.count = c10::multiply_integers(parameter.shape);
    parameter.flat = choose_flat(parameter, first_new);
    FlatParameter& flat = flats[parameter.flat];
    parameter.range.begin = flat.count;
    flat.count = round_up(parameter.range.end(), alignment);
    flat.parameters.push_back(parameters.size());
    parameters.push_back(std::move(parameter));
  }
  for (FlatParameter& flat : flats | std::views::drop(first_new)) {
    flat.count = round_up(std::max<std::int64_t>(flat.count, 1), alignment * flat.groups->shards());
    const std::int64_t each = flat.count / flat.groups->shards();
    flat.shard = {each * flat.groups->shard, each};
  }
}

void ParameterTable::add_alias(const std::string& name, Index parameter, const at::Tensor& handle,
                               const std::optional<ShardSpec>& shard_spec) {
  Parameter& original = parameters[parameter];
  if (handle.sizes() != at::IntArrayRef(original.info.shape)) {
    throw UsageError(fmt::format("{:?} of shape {} cannot be tied to {:?} of shape {}", name,
                                 handle.sizes().vec(), original.info.name, original.info.shape));
  }
  if (shard_spec != original.shard_spec) {
    throw UsageError(fmt::format("{:?} and {:?} are one parameter: split both the same way", name,
                                 original.info.name));
  }
  add_name(name, parameter);
  original.names.push_back(name);
  if (std::ranges::none_of(original.handles, [&](auto& known) { return known.is_same(handle); })) {
    handle.set_requires_grad(flats[original.flat].trainable);
    original.handles.push_back(handle);
  }
}

const Index* ParameterTable::find(const std::string& name) const {
  const auto found = names_.find(name);
  return found == names_.end() ? nullptr : &found->second;
}

Piece ParameterTable::piece(const Parameter& parameter, int shard) const {
  const std::int64_t each = flats[parameter.flat].shard.count;
  const Range held{each * shard, each};
  const std::int64_t begin = std::max(parameter.range.begin, held.begin);
  const std::int64_t count = std::min(parameter.range.end(), held.end()) - begin;
  if (count <= 0) return {};
  return {{begin - parameter.range.begin, count}, {begin - held.begin, count}};
}

std::vector<std::int64_t> ParameterTable::piece_counts(const Parameter& parameter) const {
  std::vector<std::int64_t> counts(groups_of(parameter).shards());
  for (int shard = 0; shard < std::ssize(counts); ++shard) {
    counts[shard] = piece(parameter, shard).in_parameter.count;
  }
  return counts;
}

Slice ParameterTable::slice(const Parameter& parameter) const {
  const at::IntArrayRef shape = parameter.info.shape;
  Slice runs = Slice::whole(c10::multiply_integers(shape));
  if (const auto& spec = parameter.shard_spec) {
    const std::int64_t extent = shape[spec->dimension] / spec->parts;
    const std::int64_t inner = c10::multiply_integers(shape.slice(spec->dimension + 1));
    const Range share = place.share_of(extent);
    runs = {share.begin * inner, share.count * inner, extent * inner};
  }
  const auto [skip, count] = piece(parameter).in_parameter;
  return runs.part((groups_of(parameter).experts.rank * parameter.range.count) + skip, count);
}

}  // namespace stretto::detail::inline strategies
