// Lets learners feed generators. Learners publish versions of their weights, and go on. Any rank
// pulls one whole version, or only its own slice of one, from the learners' loops.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "stretto/strategies/engine.hpp"

namespace stretto {

namespace detail::inline training {
struct SubscriberAccess;
}

/// Every rank of the engine makes the same calls, and none of them waits for another rank.
class Publisher {
 public:
  /// The name is that of an actor, which serves the last versions until the rank leaves. With
  /// `dtype`, floating tensors are published in that type.
  Publisher(Engine& engine, const std::string& name, std::optional<at::ScalarType> dtype = {});
  ~Publisher();
  Publisher(Publisher&&) noexcept;

  /// Copies this rank's part of the parameters and buffers. Versions must rise, from 0 or more.
  void publish(std::int64_t version);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

class Subscriber {
 public:
  /// `learner` is any rank of `world` that has the Publisher of that name, now or later.
  Subscriber(const World& world, const std::string& name, Rank learner);
  ~Subscriber();
  Subscriber(Subscriber&&) noexcept;

  /// Fills the parameters and buffers with the newest version, and returns that. It waits for one
  /// of `at_least` or more, by default for the stall timeout. If it throws, nothing has changed.
  std::int64_t pull(torch::nn::Module& module, std::int64_t at_least = 0,
                    std::optional<Duration> timeout = {});
  /// Every rank of the engine calls it. All get the same version, and each only its own pieces.
  std::int64_t pull(Engine& engine, std::int64_t at_least = 0,
                    std::optional<Duration> timeout = {});

  /// All that the learners have sent to this Subscriber.
  std::uint64_t received_bytes() const;

 private:
  friend struct detail::SubscriberAccess;
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto
