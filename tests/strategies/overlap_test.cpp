// Overlap is shown by order, never by speed: compute stands still until the timeline shows that a
// transfer has finished. If the transfer needed the computing thread, it never would.
#include <thread>

#include "stretto/tensors/rank_context.hpp"
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

using detail::Span;
using detail::Timeline;

Timeline& timeline_of(const World& world) {
  return detail::WorldAccess::rank_context(world)->runtime().timeline();
}

std::optional<Span> find_span(const World& world, const std::string& track,
                              const std::string& end) {
  const auto spans = timeline_of(world).spans();
  const auto found = std::ranges::find_if(
      spans, [&](const Span& span) { return span.track == track && span.name.ends_with(end); });
  return found == spans.end() ? std::nullopt : std::optional(*found);
}

Span await_span(const World& world, const std::string& track, const std::string& end) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (std::chrono::steady_clock::now() < deadline) {
    if (const auto span = find_span(world, track, end)) return *span;
    std::this_thread::yield();
  }
  throw Error("no " + track + " of " + end + " was recorded");
}

// Four units. The second calls `in_forward` and `in_backward` in the middle of its work.
Build probed(const std::function<void()>& in_forward, const std::function<void()>& in_backward) {
  return [=](Piece& net) {
    auto first = net.block("first");
    auto second = net.unit("second", [=](Piece& self) {
      return [=, layer = self.linear("layer")](const at::Tensor& x) {
        const at::Tensor hidden = layer(x);
        in_forward();
        hidden.register_hook([=](const at::Tensor& /*gradient*/) { in_backward(); });
        return hidden.tanh();
      };
    });
    auto third = net.block("third");
    auto fourth = net.block("fourth");
    return [=](const at::Tensor& x) { return fourth(third(second(first(x)))); };
  };
}

void step_once(const World& world, const Build& build, const EngineOptions& options) {
  const auto net = make(build);
  Engine engine(world, *net, Sgd{}, options);
  timeline_of(world).start();
  engine.backward(loss_of(net->forward(rows(2, world.rank()))), 2);
  engine.step();
  engine.finish();
}

TEST(Overlap, FsdpGathersTheNextStepsFirstUnitsOnceTheyAreUpdated) {
  on_ranks(2, [](World& world) {
    step_once(world, probed([] {}, [] {}), {});
    const TimePoint update = find_span(world, "compute", "optimizer")->begin;
    std::vector<std::string> gathered;
    for (const Span& span : timeline_of(world).spans()) {
      if (span.track == "gather" && span.begin > update) gathered.push_back(span.name);
    }
    using ::testing::EndsWith;
    EXPECT_THAT(gathered, ::testing::ElementsAre(EndsWith(" first"), EndsWith(" second")));
  });
}

TEST(Overlap, FsdpGathersTheNextUnitAndReducesTheLastWhileOneComputes) {
  on_ranks(2, [](World& world) {
    Span gather;
    Span reduce;
    step_once(world,
              probed([&] { gather = await_span(world, "gather", " third"); },
                     [&] { reduce = await_span(world, "reduce", " third"); }),
              {});
    EXPECT_GT(gather.begin, find_span(world, "compute", "forward first")->end);
    EXPECT_LT(gather.end, find_span(world, "compute", "forward second")->end);
    EXPECT_GT(reduce.begin, find_span(world, "compute", "backward third")->end);
    EXPECT_LT(reduce.end, find_span(world, "compute", "backward second")->end);
  });
}

TEST(Overlap, SwitchedOffNoTransferRunsBesideCompute) {
  on_ranks(2, [](World& world) {
    step_once(world, three_blocks, {.overlap = false});
    auto spans = timeline_of(world).spans();
    std::erase_if(spans, [](const Span& span) {
      return span.track == "waiting" || span.name == "optimizer";
    });
    EXPECT_EQ(std::ranges::count(spans, "compute", &Span::track), 6);
    for (const Span& compute : spans) {
      for (const Span& transfer : spans) {
        if (compute.track != "compute" || transfer.track == "compute") continue;
        EXPECT_TRUE(transfer.end <= compute.begin || transfer.begin >= compute.end)
            << transfer.name << " ran beside " << compute.name;
      }
    }
  });
}

TEST(Overlap, TheOtherModesReduceDuringBackwardToo) {
  for (const Sharding sharding : {Sharding::ddp, Sharding::zero1, Sharding::zero2}) {
    on_ranks(2, [=](World& world) {
      Span reduce;
      step_once(world, probed([] {}, [&] { reduce = await_span(world, "reduce", " third"); }),
                {.sharding = sharding});
      EXPECT_LT(reduce.end, find_span(world, "compute", "backward second")->end);
    });
  }
}

TEST(Overlap, AModelWithoutUnitsIsReducedInBucketsDuringBackward) {
  on_ranks(2, [](World& world) {
    bool has_reduced = false;
    const Build build = [&](Piece& net) {
      return [&, low = net.linear("low"), high = net.linear("high")](const at::Tensor& x) {
        const at::Tensor hidden = low(x);
        hidden.register_hook([&](const at::Tensor& /*gradient*/) {
          await_span(world, "reduce", " high.bias");
          has_reduced = true;
        });
        return high(hidden.tanh());
      };
    };
    step_once(world, build, {.sharding = Sharding::ddp, .bucket_bytes = 1});
    EXPECT_TRUE(has_reduced);
  });
}

TEST(Overlap, OnAndOffGiveTheSameBits) {
  on_every_layout([](const World& world, EngineOptions options) {
    const Case test{.microbatches = {3, 1, 2, 4, 2, 5, 1, 1, 2}, .optimizer = AdamW{.lr = 0.01}};
    options.clip = 0.5;
    const History overlapped = train(world, test, options);
    options.overlap = false;
    expect_same(train(world, test, options), overlapped, 0);
  });
}

TEST(Overlap, OffloadingGivesTheSameBitsOnTheHost) {
  on_every_layout([](const World& world, EngineOptions options) {
    const Case test{.microbatches = {3, 1, 2, 4, 2, 5, 1, 1, 2}, .optimizer = AdamW{.lr = 0.01}};
    options.clip = 0.5;
    options.precision = world.size() % 2 == 0 ? Precision::bf16 : Precision::fp32;
    const History in_place = train(world, test, options);
    options.offload = true;
    expect_same(train(world, test, options), in_place, 0);
  });
}

}  // namespace
}  // namespace stretto::testing
