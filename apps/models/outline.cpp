#include "apps/models/outline.hpp"

#include <functional>
#include <numeric>
#include <utility>

namespace stretto::detail::inline apps {

std::int64_t ParameterOutline::elements() const {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

double BlockOutline::cost(std::int64_t seq_len) const {
  return static_cast<double>(multiply_adds_per_token + (multiply_adds_per_pair * seq_len));
}

std::vector<ParameterInfo> ModelOutline::parameters() const {
  std::vector<ParameterInfo> all;
  for (const BlockOutline& block : blocks) {
    for (const ParameterOutline& parameter : block.parameters) {
      if (!ties.contains(parameter.name)) all.push_back({parameter.name, parameter.shape});
    }
  }
  return all;
}

std::int64_t ModelOutline::parameter_count() const {
  std::int64_t total = 0;
  for (const BlockOutline& block : blocks) {
    for (const ParameterOutline& parameter : block.parameters) {
      if (!ties.contains(parameter.name)) total += parameter.elements();
    }
  }
  return total;
}

std::vector<double> ModelOutline::costs(std::int64_t seq_len) const {
  std::vector<double> all;
  all.reserve(blocks.size());
  for (const BlockOutline& block : blocks) all.push_back(block.cost(seq_len));
  return all;
}

void add_head(ModelOutline& outline, std::vector<ParameterOutline> norm, bool tied) {
  const std::string weight = "lm_head.weight";
  if (tied) outline.ties[weight] = outline.blocks.front().parameters.front().name;
  BlockOutline head{.parameters = std::move(norm),
                    // The loss's own memory does not grow with the tokens: see loss_chunks.hpp.
                    .activations = {.whole_per_token = 3 * outline.width},
                    .multiply_adds_per_token = outline.vocabulary * outline.width,
                    .tensor_all_reduces = 1};
  head.parameters.push_back({weight, {outline.vocabulary, outline.width}, true});
  outline.blocks.push_back(std::move(head));
}

}  // namespace stretto::detail::inline apps
