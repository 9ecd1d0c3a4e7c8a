// Random models, batches and layouts against one process. A failure prints its seed.
#include <numeric>
#include <random>

#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}
  int below(int limit) { return static_cast<int>(engine_() % limit); }
  bool one_in(int odds) { return below(odds) == 0; }

 private:
  std::mt19937_64 engine_;
};

Piece::Forward grow(Piece& self, Dice& dice, Tensors& weights, int depth) {
  std::vector<Piece::Forward> parts;
  for (int index = 0, count = 1 + dice.below(4); index < count; ++index) {
    const std::string name = "part" + std::to_string(index);
    const int kind = dice.below(depth < 2 ? 7 : 4);
    if (kind == 0 && !parts.empty()) {
      parts.push_back(parts[dice.below(static_cast<int>(parts.size()))]);
    } else if (kind <= 1) {
      if (weights.empty() || dice.one_in(2)) weights.push_back(torch::randn({width, width}) / 4);
      const at::Tensor weight =
          self.register_parameter(name, weights[dice.below(static_cast<int>(weights.size()))]);
      parts.emplace_back([=](const at::Tensor& x) { return x.matmul(weight).tanh(); });
    } else if (kind <= 3) {
      const int hidden = 1 + dice.below(40);
      const auto layers =
          in_turn({self.linear(name + "up", width, hidden), self.linear(name + "down", hidden)});
      // Whether a microbatch skips it depends on the number of its rows.
      parts.emplace_back([=, skipped = dice.below(8)](const at::Tensor& x) {
        return x.size(0) == skipped ? x : x + layers(x).tanh();
      });
    } else {
      parts.push_back(
          self.unit(name, [&](Piece& unit) { return grow(unit, dice, weights, depth + 1); }));
    }
  }
  return in_turn(parts);
}

Build random_model(std::uint64_t seed) {
  return [=](Piece& net) {
    Dice dice(seed);
    Tensors weights;
    const auto body = grow(net, dice, weights, 0);
    for (const at::Tensor& parameter : net.parameters())
      parameter.set_requires_grad(!dice.one_in(4));
    return in_turn({body, dice.one_in(2) ? net.linear("head") : net.block("head")});
  };
}

TEST(Property, AnyModelOnAnyLayoutGivesTheNumbersOfOneProcess) {
  on_ranks(4, [](World& world) {
    for (std::uint64_t seed = 0; seed < 150; ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      Dice dice(~seed);
      std::vector<Rank> ranks(1 + dice.below(4));
      std::iota(ranks.begin(), ranks.end(), 0);
      if (world.rank() >= std::ssize(ranks)) continue;

      Case test{.build = random_model(seed),
                .microbatches = std::vector<std::int64_t>(1 + dice.below(9)),
                .steps = 2,
                .optimizer = Sgd{.lr = 0.02, .momentum = 0.5 * dice.below(2), .weight_decay = 0.1},
                .accumulates = dice.one_in(2)};
      for (std::int64_t& count : test.microbatches) count = 1 + dice.below(4);
      const EngineOptions options{.sharding = all_modes.at(dice.below(4)),
                                  .shard_group = ranks.size() == 4 ? 2 * dice.below(2) : 0,
                                  .recompute = dice.one_in(3),
                                  .clip = 0.3 * dice.below(2),
                                  .overlap = !dice.one_in(5),
                                  .bucket_bytes = std::size_t{1} << dice.below(16),
                                  .offload = dice.one_in(3)};
      SCOPED_TRACE(fmt::format("{} ranks, mode {}, recompute {}, accumulate {}, microbatches {}",
                               ranks.size(), static_cast<int>(options.sharding), options.recompute,
                               test.accumulates, test.microbatches));
      expect_one_process_numbers(world.subset(ranks), test, options);
    }
  });
}

}  // namespace
}  // namespace stretto::testing
