#include "stretto/strategies/survey.hpp"

#include <algorithm>
#include <unordered_map>

#include <fmt/format.h>

namespace stretto::detail {
namespace {

std::string join(const std::string& prefix, const std::string& name) {
  return prefix.empty() || name.empty() ? prefix + name : prefix + "." + name;
}

struct Sighting {
  Parameter parameter;
  std::vector<std::string> other_names;
  /// The units that enclose all its names, outermost first.
  std::vector<Index> units;
};

class Walk {
 public:
  Walk(Survey& survey, ParameterTable& table, Index enclosing)
      : survey_(survey), table_(table), units_{enclosing} {}

  void visit(torch::nn::Module& module, const std::string& name) {
    const bool is_unit = enter(module, name);
    const auto buffers = module.named_buffers(/*recurse=*/false);
    for (const auto& buffer : buffers) {
      if (buffer->defined()) survey_.buffers.emplace_back(join(name, buffer.key()), *buffer);
    }
    const at::Tensor* statistics = buffers.find("running_mean");
    for (const auto& parameter : module.named_parameters(/*recurse=*/false)) {
      see(join(name, parameter.key()), *parameter, statistics && statistics->defined());
    }
    for (const auto& parameter : module.named_parameters(/*recurse=*/false)) {
      if (!parameter->requires_grad() && !survey_.ties.contains(join(name, parameter.key())))
        continue;
      for (const Index unit : units_) table_.units[unit].trains = true;
    }
    for (const auto& child : module.named_children()) visit(**child, join(name, child.key()));
    if (is_unit) units_.pop_back();
  }

  std::vector<Sighting> sightings;

 private:
  bool enter(torch::nn::Module& module, const std::string& name) {
    auto* summer = dynamic_cast<Summer*>(&module);
    if (summer && survey_.attached.emplace(summer, survey_.summers.size()).second) {
      survey_.summers.emplace_back(name, summer);
    }
    auto* unit = dynamic_cast<UnitBase*>(&module);
    if (!unit) return false;
    const auto [known, is_new] = survey_.attached.try_emplace(unit);
    if (is_new) known->second = table_.add_unit(name.empty() ? module.name() : name, units_.back());
    units_.push_back(known->second);
    return true;
  }

  void see(const std::string& name, const at::Tensor& tensor, bool keeps_type) {
    const auto [known, is_new] = places_.emplace(tensor.unsafeGetTensorImpl(), sightings.size());
    if (is_new) {
      Parameter parameter{.info = {name, tensor.sizes().vec()}, .handles = {tensor}};
      parameter.keeps_type = keeps_type;
      sightings.push_back({.parameter = std::move(parameter), .units = units_});
      return;
    }
    Sighting& first = sightings[known->second];
    first.other_names.push_back(name);
    std::erase_if(first.units, [&](Index unit) { return std::ranges::count(units_, unit) == 0; });
  }

  Survey& survey_;
  ParameterTable& table_;
  std::vector<Index> units_;
  std::unordered_map<const void*, std::size_t> places_;
};

}  // namespace

void Survey::add(ParameterTable& table, torch::nn::Module& module, const std::string& name,
                 Index enclosing) {
  Walk walk(*this, table, enclosing);
  walk.visit(module, name);

  std::vector<Parameter> added;
  for (Sighting& sighting : walk.sightings) {
    const std::string& own = sighting.parameter.info.name;
    if (ties.contains(own)) continue;
    const bool is_tied = std::ranges::count(ties | std::views::values, own) > 0;
    sighting.parameter.unit = is_tied ? root_unit : sighting.units.back();
    added.push_back(sighting.parameter);
  }
  table.add_parameters(std::move(added));

  for (const Sighting& sighting : walk.sightings) {
    const std::string& own = sighting.parameter.info.name;
    const at::Tensor& handle = sighting.parameter.handles.front();
    if (const auto tie = ties.find(own); tie != ties.end()) {
      const Index* original = table.find(tie->second);
      if (!original) {
        throw UsageError(
            fmt::format("{:?} is tied to {:?}, which is no parameter before it", own, tie->second));
      }
      table.add_alias(own, *original, handle);
    }
    for (const std::string& other : sighting.other_names) {
      table.add_alias(other, *table.find(own), handle);
    }
  }
}

}  // namespace stretto::detail
