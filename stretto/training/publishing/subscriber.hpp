// Pulls into tensors that are no module's, as Python has them.
#pragma once

#include <vector>

#include "stretto/training/publisher.hpp"

namespace stretto::detail::inline training {

/// A tensor to fill: all of the published one of that name, or a range along one dimension.
struct PullTarget {
  std::string name;
  at::Tensor tensor;
  /// The dimension, and where the range begins.
  std::optional<std::pair<std::int64_t, std::int64_t>> part;
};

struct SubscriberAccess {
  static std::int64_t pull(Subscriber& subscriber, const std::vector<PullTarget>& targets,
                           std::int64_t at_least, std::optional<Duration> timeout);
};

}  // namespace stretto::detail::inline training
