#include "stretto/strategies/published.hpp"

#include <future>
#include <set>

#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

std::shared_ptr<Piece> make_net() { return make(three_blocks); }

/// Takes a step, and returns what the model then makes of the probe.
at::Tensor train_and_probe(const World& world, Piece& net, Engine& engine, std::uint64_t key) {
  engine.backward(loss_of(net.forward(rows(2, (key * 4) + world.rank()))), 2);
  engine.step();
  const at::NoGradGuard no_grad;
  return net.forward(rows(3, 0));
}

TEST(Published, ReadersOnOtherThreadsSeeExactlyTheModelOfTheStepThatTheyAreTold) {
  on_ranks(2, [](World& world) {
    for (const Sharding sharding : all_modes) {
      const auto net = make_net();
      Engine engine(world, *net, Sgd{.lr = 0.1}, {.sharding = sharding});
      Published<Piece> published(make_net, /*copies=*/4);
      Tensors expected{train_and_probe(world, *net, engine, 0)};
      ASSERT_TRUE(published.publish(engine, 0));

      constexpr std::int64_t last = 10;
      std::stop_source stop;
      auto read = [&] {
        std::vector<std::pair<std::int64_t, at::Tensor>> seen;
        for (bool is_final = false; !is_final;) {
          is_final = stop.stop_requested();
          const auto [model, step] = published.latest();
          seen.emplace_back(step, model->forward(rows(3, 0)));
          std::this_thread::yield();
        }
        return seen;
      };
      std::array readers{std::async(std::launch::async, read),
                         std::async(std::launch::async, read)};
      // Declared after the readers, so that they are stopped before they are waited for.
      std::shared_ptr<void> stopper(nullptr, [&](void*) { stop.request_stop(); });
      for (std::int64_t step = 1; step <= last; ++step) {
        expected.push_back(train_and_probe(world, *net, engine, step));
        EXPECT_TRUE(published.publish(engine, step)) << "two readers hold two copies at most";
      }
      stopper.reset();

      for (auto& reader : readers) {
        const auto seen = reader.get();
        EXPECT_EQ(seen.back().first, last);
        EXPECT_TRUE(std::ranges::is_sorted(seen | std::views::keys));
        for (const auto& [step, outputs] : seen) {
          ASSERT_TRUE(outputs.equal(expected[step])) << step;
          ASSERT_FALSE(outputs.requires_grad());
        }
      }
    }
  });
}

TEST(Published, AReaderThatHoldsOnCostsNoMemoryAndHoldsUpNoRank) {
  on_ranks(2, [](World& world) {
    const auto net = make_net();
    Engine engine(world, *net, Sgd{.lr = 0.1});
    std::optional<Published<Piece>> published(std::in_place, make_net);
    const at::Tensor first = train_and_probe(world, *net, engine, 1);
    published->publish(engine, 1);
    Published<Piece>::Copy held;
    if (world.rank() == 0) held = published->latest();

    std::set<const Piece*> copies;
    for (const std::int64_t step : {2, 3, 4}) {
      train_and_probe(world, *net, engine, step);
      EXPECT_EQ(published->publish(engine, step), step == 2 || world.rank() == 1);
      EXPECT_EQ(published->latest().step, world.rank() == 0 ? 2 : step);
      copies.insert(published->latest().model.get());
    }
    EXPECT_LE(copies.size(), 2);
    if (held.model) EXPECT_TRUE(held.model->forward(rows(3, 0)).equal(first));

    held = {};
    const at::Tensor fifth = train_and_probe(world, *net, engine, 5);
    EXPECT_TRUE(published->publish(engine, 5));
    held = published->latest();
    published.reset();
    EXPECT_FALSE(held.model->is_training());
    EXPECT_TRUE(held.model->forward(rows(3, 0)).equal(fifth));
  });
}

TEST(Published, RefusesMisuse) {
  const auto net = make_net();
  EXPECT_THAT([&] { Published<Piece>([&] { return std::shared_ptr(net); }); },
              ThrowsMessage<UsageError>(HasSubstr("builds a new model")));
  EXPECT_THROW(Published<Piece>(make_net, 1), UsageError);
  const Published<Piece> published(make_net);
  EXPECT_THAT([&] { published.latest(); }, ThrowsMessage<UsageError>(HasSubstr("publish first")));
}

}  // namespace
}  // namespace stretto::testing
