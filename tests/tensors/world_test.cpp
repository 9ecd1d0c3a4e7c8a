#include <torch/torch.h>

#include "stretto/transports/open.hpp"
#include "tests/support/ranks.hpp"
#include "tests/tensors/communicator_suite.hpp"

namespace stretto::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

void check_collectives(const World& world) {
  const int size = world.size();
  const int total = size * (size + 1) / 2;
  for (const auto type :
       {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kLong, at::kByte}) {
    const at::Tensor base = torch::arange(6).view({2, 3}).to(type);
    const at::Tensor own = base * (world.rank() + 1);

    const at::Tensor summed = own.clone();
    world.all_reduce(summed.t());
    EXPECT_TRUE(summed.equal(base * total)) << type;

    const at::Tensor greatest = own.clone();
    world.all_reduce(greatest, Reduction::max);
    EXPECT_TRUE(greatest.equal(base * size));

    const at::Tensor copied = own.clone();
    world.broadcast(copied, size - 1);
    EXPECT_TRUE(copied.equal(base * size));

    const at::Tensor stacked = world.all_gather(own);
    for (int rank = 0; rank < size; ++rank) EXPECT_TRUE(stacked[rank].equal(base * (rank + 1)));

    const at::Tensor before = stacked.clone();
    EXPECT_TRUE(world.reduce_scatter(stacked).equal(own * size));
    EXPECT_TRUE(stacked.equal(before));
  }
  EXPECT_EQ(world.all_gather(torch::empty({0, 2})).sizes(), at::IntArrayRef({size, 0, 2}));
  EXPECT_EQ(world.all_gather(torch::tensor(world.rank() == 0)).sum().item<int>(), 1);
  world.barrier();
}

TEST(Gpu, OpensExactlyWhenNothingIsMissing) {
  if (const auto missing = detail::why_no_gpu()) {
    EXPECT_THAT([] { detail::open_cuda_device({}); }, ThrowsMessage<UsageError>(*missing));
  } else {
    EXPECT_EQ(detail::open_cuda_device({})->memory(), MemoryKind::device);
  }
}

TEST(World, AProgramStartedByHandIsAJobOfOneRank) {
  check_collectives(World::join({.device = DeviceChoice::cpu}));
}

TEST(World, CollectivesWorkOnAllRanksAndOnSubsets) {
  on_ranks(3, [](World& world) {
    check_collectives(world);
    if (world.rank() == 1) return;
    const World pair = world.subset({2, 0});
    EXPECT_EQ(pair.rank(), world.rank() == 2 ? 0 : 1);
    check_collectives(pair);
  });
}

TEST(Communicator, CombinesEveryTypeByEveryReduction) {
  on_ranks(3, check_every_type_and_reduction);
}
TEST(Communicator, MovesTensorsOfAnyLayout) { on_ranks(3, check_calls_that_move_tensors); }
TEST(Communicator, ServesTheBackendOfTorchDistributed) { on_ranks(3, check_the_backend); }

TEST(World, AsynchronousCallsMayBeWaitedForInAnyOrder) {
  on_ranks(2, [](World& world) {
    Pending large = world.all_reduce_async(torch::ones({1 << 20}));
    Pending small = world.all_gather_async(torch::tensor(world.rank()));
    Pending barrier = world.barrier_async();
    barrier.wait();
    EXPECT_TRUE(large.is_ready());
    if (world.rank() == 0) large.wait();
    EXPECT_TRUE(small.wait().equal(torch::arange(2)));
    EXPECT_TRUE(large.wait().eq(2).all().item<bool>());
  });
}

TEST(World, BadArgumentsAreRefusedAndChangeNothing) {
  on_ranks(2, [](World& world) {
    EXPECT_THROW(world.all_reduce(at::Tensor()), UsageError);
    EXPECT_THROW(world.all_reduce(torch::ones({2}, at::kBool), Reduction::average), UsageError);
    EXPECT_THROW(world.all_to_all(torch::ones({3})), UsageError);
    EXPECT_THROW(world.all_to_all(torch::ones({3}), {1, 1}, {1, 1}), UsageError);
    EXPECT_THROW(world.all_gather_into(torch::ones({3}), torch::ones({2})), UsageError);
    EXPECT_THROW(world.all_gather_into(torch::ones({2}), torch::ones({1}, torch::requires_grad())),
                 UsageError);
    EXPECT_THROW(world.send(torch::ones({2}), world.rank()), UsageError);
    EXPECT_THROW(world.broadcast(torch::ones({2}), 2), UsageError);
    EXPECT_THROW(world.reduce_scatter(torch::ones({3})), UsageError);
    EXPECT_THROW(world.subset({1 - world.rank()}), UsageError);
    EXPECT_THROW(world.subset({0, 1, 1}), UsageError);
    world.barrier();
  });
}

TEST(World, RanksWhoseTensorsDifferAreNamed) {
  fails_on_ranks(
      2, AllOf(HasSubstr("diverged"), HasSubstr("Float[2, 3]"), HasSubstr("Float[3, 2]")),
      [](World& world) { world.all_reduce(torch::ones({2 + world.rank(), 3 - world.rank()})); });
}

// `spread` makes a rank's output of its input, and `whole` those of all ranks, in one process.
void expect_gradients(const World& world, const std::function<at::Tensor(at::Tensor)>& spread,
                      const std::function<at::Tensor(const at::Tensor&)>& whole) {
  torch::manual_seed(0);
  const int size = world.size();
  // Whole numbers, so that there are zeros and ties.
  const at::Tensor inputs = torch::randint(-2, 3, {size, size, 16}, at::kDouble).requires_grad_();
  const at::Tensor outputs = whole(inputs);
  const at::Tensor weights = torch::randn_like(outputs);
  (outputs.sin() * weights).sum().backward();

  const at::Tensor own = inputs[world.rank()].detach().t().contiguous().requires_grad_();
  (spread((own * 1).t()).sin() * weights[world.rank()]).sum().backward();
  EXPECT_TRUE(own.grad().t().allclose(inputs.grad()[world.rank()]));
}

TEST(World, CollectivesCarryTheGradientsOfOneProcess) {
  on_ranks(3, [](World& everyone) {
    const World world = everyone.subset({2, 0, 1});
    const auto to_all = [](const at::Tensor& one) { return torch::stack({one, one, one}); };
    expect_gradients(world, [&](at::Tensor own) { return world.all_gather(own); }, to_all);
    expect_gradients(
        world, [&](at::Tensor own) { return world.broadcast_async(own, 1).wait(); },
        [&](const at::Tensor& all) { return to_all(all[1]); });
    expect_gradients(
        world, [&](at::Tensor own) { return world.scatter(own, 1); },
        [](const at::Tensor& all) { return all[1]; });
    expect_gradients(
        world, [&](at::Tensor own) { return world.all_to_all(own); },
        [](const at::Tensor& all) { return all.transpose(0, 1); });
    expect_gradients(
        world, [&](at::Tensor own) { return world.gather(own, 1).square().sum(0); },
        [](const at::Tensor& all) {
          return torch::stack({all[0] * 0, all.square().sum(0), all[0] * 0});
        });
    const std::map<Reduction, std::function<at::Tensor(const at::Tensor&)>> reductions{
        {Reduction::sum, [](const at::Tensor& all) { return all.sum(0); }},
        {Reduction::average, [](const at::Tensor& all) { return all.mean(0); }},
        {Reduction::product, [](const at::Tensor& all) { return all.prod(0); }},
        {Reduction::min, [](const at::Tensor& all) { return all.amin(0); }},
        {Reduction::max, [](const at::Tensor& all) { return all.amax(0); }}};
    for (const auto& [reduction, combine] : reductions) {
      const auto in_place = [&](at::Tensor own) {
        world.all_reduce(own, reduction);
        return own;
      };
      expect_gradients(world, in_place,
                       [&](const at::Tensor& all) { return to_all(combine(all)); });
      expect_gradients(
          world, [&](at::Tensor own) { return world.reduce_scatter(own, reduction); }, combine);
      expect_gradients(
          world, [&](at::Tensor own) { return world.reduce_async(own, 1, reduction).wait(); },
          [&](const at::Tensor& all) { return torch::stack({all[0], combine(all), all[2]}); });
    }
  });
}

TEST(World, BackwardDoesNotDependOnTheOrderOfWaiting) {
  on_ranks(2, [](World& world) {
    const at::Tensor first = torch::ones({2}, torch::requires_grad());
    const at::Tensor second = torch::ones({2}, torch::requires_grad());
    std::array pending{world.all_gather_async(first), world.all_gather_async(second)};
    pending.at(world.rank()).wait();
    pending.at(1 - world.rank()).wait();
    (pending[0].wait() + 10 * pending[1].wait()).sum().backward();
    EXPECT_TRUE(first.grad().equal(torch::full({2}, 2.0F)));
    EXPECT_TRUE(second.grad().equal(torch::full({2}, 20.0F)));
  });
}

TEST(World, RanksThatDifferentiateDifferentCallsAreNamed) {
  fails_on_ranks(2, AllOf(HasSubstr("diverged"), HasSubstr("the gradient of call")),
                 [](World& world) {
                   const at::Tensor own = torch::ones({2}, torch::requires_grad());
                   const std::array gathered{world.all_gather(own), world.all_gather(own)};
                   gathered.at(world.rank()).sum().backward();
                 });
}

TEST(World, AGraphDoesNotKeepItsRankInTheJob) {
  const at::Tensor gathered = World::join({.device = DeviceChoice::cpu})
                                  .all_gather(torch::ones({2}, torch::requires_grad()));
  EXPECT_THAT([&] { gathered.sum().backward(); }, ThrowsMessage<UsageError>(HasSubstr("has left")));
}

struct Scale {
  using Reply = std::vector<at::Tensor>;
  std::vector<at::Tensor> tensors;
};

class Doubler : public Actor {
 public:
  using Accepts = Messages<Scale>;
  std::vector<at::Tensor> handle(Scale scale) {
    for (at::Tensor& tensor : scale.tensors) {
      if (tensor.defined()) tensor = tensor * 2;
    }
    return scale.tensors;
  }
};

TEST(World, TensorsTravelInMessagesAndAFinishedRankStillAnswers) {
  on_ranks(2, [](World& world) {
    if (world.rank() == 0) {
      world.actors().spawn<Doubler>("doubler");
      return;
    }
    const std::vector<at::Tensor> sent{torch::randn({700, 500}).t(), torch::tensor(3),
                                       torch::ones({0, 4}, at::kBFloat16), at::Tensor()};
    const auto back = world.actors().find<Doubler>(0, "doubler").request(Scale{sent}, 2min).get();
    for (const int index : {0, 1, 2}) EXPECT_TRUE(back[index].equal(sent[index] * 2)) << index;
    EXPECT_FALSE(back[3].defined());
  });
}

TEST(World, ATensorWhoseShapeWasDamagedIsRefused) {
  detail::Packet packet = wire::encode(torch::ones({4}));
  packet.bytes[packet.bytes.find('\4')] = '\5';
  EXPECT_THAT([&] { wire::decode<at::Tensor>(packet); },
              ThrowsMessage<Error>(HasSubstr("shape and size disagree")));
}

}  // namespace
}  // namespace stretto::testing
