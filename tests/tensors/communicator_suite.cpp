#include "tests/tensors/communicator_suite.hpp"

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/torch.h>

#include "stretto/tensors/backend/torch_backend.hpp"
#include "tests/support/ranks.hpp"

namespace stretto::testing {
namespace {

using namespace std::chrono_literals;
using detail::Communicator;
using TensorVector = std::vector<at::Tensor>;

Communicator communicator_of(const World& world) {
  return {detail::WorldAccess::rank_context(world), detail::WorldAccess::group(world)};
}

bool same_values(const at::Tensor& got, const at::Tensor& expected) {
  return got.cpu().to(at::kComplexDouble).equal(expected.to(at::kComplexDouble));
}

/// Small whole numbers, so that every type holds every result exactly, but for the averages.
at::Tensor values_of(Rank rank, int ranks, at::ScalarType type) {
  const at::Tensor values = (torch::arange(ranks * 4) * (rank + 1) + rank).remainder(3);
  const at::Tensor rows = values.view({ranks, 2, 2});
  if (!at::isComplexType(type)) return rows.to(type);
  return torch::complex(rows.to(at::kDouble), rows.flip(0).to(at::kDouble)).to(type);
}

at::Tensor combined(Reduction reduction, int ranks, at::ScalarType type) {
  const bool is_integral = at::isIntegralType(type, /*includeBool=*/true);
  const auto wide = is_integral ? at::kLong : at::isComplexType(type) ? type : at::kDouble;
  at::Tensor all = values_of(0, ranks, type).to(wide);
  for (Rank rank = 1; rank < ranks; ++rank) {
    const at::Tensor next = values_of(rank, ranks, type).to(wide);
    if (reduction == Reduction::sum || reduction == Reduction::average) all += next;
    if (reduction == Reduction::product) all *= next;
    if (reduction == Reduction::min) all = all.minimum(next);
    if (reduction == Reduction::max) all = all.maximum(next);
    if (reduction == Reduction::bit_and) all &= next;
    if (reduction == Reduction::bit_or) all |= next;
    if (reduction == Reduction::bit_xor) all ^= next;
  }
  return (reduction == Reduction::average ? all / ranks : all).to(type);
}

void check_reduction(const World& world, at::ScalarType type, Reduction reduction) {
  SCOPED_TRACE(fmt::format("{} of {}", detail::name_of(reduction), c10::toString(type)));
  const Communicator group = communicator_of(world);
  const at::Tensor own = values_of(world.rank(), world.size(), type);
  const at::Tensor expected = combined(reduction, world.size(), type);
  const auto fresh = [&] { return own.clone().to(world.device()); };

  const at::Tensor everywhere = fresh();
  group.all_reduce(everywhere.transpose(1, 2), reduction).wait();
  EXPECT_TRUE(same_values(everywhere, expected));

  const at::Tensor on_last = fresh();
  group.reduce(on_last, reduction, world.size() - 1).wait();
  EXPECT_TRUE(same_values(on_last, world.rank() == world.size() - 1 ? expected : own));

  const at::Tensor whole = fresh();
  const at::Tensor shard = torch::empty_like(whole[0]);
  group.reduce_scatter(shard, whole, reduction).wait();
  EXPECT_TRUE(same_values(shard, expected[world.rank()]));
  EXPECT_TRUE(same_values(whole, own));
}

at::Tensor reduced(const World& world, const at::Tensor& own, Reduction reduction) {
  const at::Tensor tensor = own.to(world.device());
  communicator_of(world).all_reduce(tensor, reduction).wait();
  return tensor.cpu();
}

/// What `from` has for `to`. The parts differ in size, and some are empty.
at::Tensor part_of(Rank from, Rank to, std::int64_t rows) {
  return torch::arange(((from + (2 * to)) % 3) * rows * 2, at::kFloat).view({-1, 2}) + 10 * from +
         to;
}

void check_unequal_parts(const World& world, std::int64_t rows) {
  const Communicator group = communicator_of(world);
  const auto each = [&](const std::function<at::Tensor(Rank)>& make) {
    TensorVector parts;
    parts.reserve(world.size());
    for (Rank rank = 0; rank < world.size(); ++rank) parts.push_back(make(rank).to(world.device()));
    return parts;
  };
  const Rank self = world.rank();
  const TensorVector received = each([&](Rank from) { return part_of(from, self, rows).zero_(); });
  group.all_to_all(received, each([&](Rank to) { return part_of(self, to, rows); })).wait();
  const TensorVector gathered = each([&](Rank from) { return part_of(from, 1, rows).zero_(); });
  group.all_gather(gathered, part_of(self, 1, rows).to(world.device())).wait();
  for (Rank from = 0; from < world.size(); ++from) {
    EXPECT_TRUE(same_values(received[from], part_of(from, self, rows)));
    EXPECT_TRUE(same_values(gathered[from], part_of(from, 1, rows)));
  }
  const at::Tensor sum = torch::zeros_like(gathered[self]);
  group.reduce_scatter(sum, gathered, Reduction::sum).wait();
  EXPECT_TRUE(same_values(sum, part_of(self, 1, rows) * world.size()));
}

}  // namespace

void check_every_type_and_reduction(World& world) {
  using enum Reduction;
  for (const auto type : {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kUInt16,
                          at::kUInt32, at::kUInt64, at::kBool}) {
    for (const Reduction how : {sum, product, min, max, average, bit_and, bit_or, bit_xor}) {
      if (type != at::kBool || how != average) check_reduction(world, type, how);
    }
  }
  for (const auto type :
       {at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    for (const Reduction how : {sum, product, min, max, average}) check_reduction(world, type, how);
  }
  for (const auto type : {at::kComplexFloat, at::kComplexDouble}) {
    for (const Reduction how : {sum, product, average}) check_reduction(world, type, how);
  }

  // The sums would overflow.
  EXPECT_EQ(reduced(world, torch::full({1}, 60'000, at::kHalf), average).item<float>(), 60'000);
  EXPECT_EQ(reduced(world, torch::full({1}, 120, at::kChar), average).item<int>(), 120);
  const at::Tensor top = torch::full({1}, world.rank() == 0 ? -1 : 1, at::kLong).view(at::kUInt64);
  EXPECT_EQ(reduced(world, top, max).view(at::kLong).item<std::int64_t>(), -1);
  EXPECT_THROW(reduced(world, torch::ones({1}), bit_or), UsageError);
  EXPECT_THROW(reduced(world, torch::ones({1}, at::kComplexFloat), max), UsageError);
}

void check_calls_that_move_tensors(World& world) {
  const Rank self = world.rank();
  const int size = world.size();
  const at::Tensor table = torch::arange(size * size * 2).view({size, size, 2}).to(at::kShort);
  const at::Tensor own = table[self].to(world.device());

  EXPECT_TRUE(same_values(world.gather(own, 1), self == 1 ? table : table.narrow(0, 0, 0)));
  EXPECT_TRUE(same_values(world.scatter(own, 1), table[1][self]));
  EXPECT_TRUE(same_values(world.all_to_all(own), table.select(1, self)));
  const at::Tensor in_place = own.clone();
  world.all_to_all_into(in_place, in_place);
  EXPECT_TRUE(same_values(in_place, table.select(1, self)));
  const at::Tensor strided = torch::empty({2, size, size}, own.options()).permute({2, 1, 0});
  world.all_gather_into(strided, own);
  EXPECT_TRUE(same_values(strided, table));
  // The input is a part of the output, but not this rank's own part.
  const at::Tensor shifted = own.expand({size, size, 2}).contiguous();
  world.all_gather_into(shifted, shifted[0]);
  EXPECT_TRUE(same_values(shifted, table));
  const at::Tensor conjugate = values_of(1, size, at::kComplexFloat).to(world.device()).conj();
  EXPECT_TRUE(same_values(world.all_gather(conjugate)[0], conjugate.cpu()));
  for (const std::int64_t rows : {1, 70'000}) check_unequal_parts(world, rows);

  const at::Tensor passed = own.clone();
  if (self > 0) EXPECT_EQ(world.receive(passed.t(), self - 1), self - 1);
  if (self + 1 < size) world.send(passed.t(), self + 1);
  EXPECT_TRUE(same_values(passed, table[0]));
  world.barrier();
}

void check_the_backend(World& world) {
  const auto store = c10::make_intrusive<c10d::FileStore>(folder() / "store", world.size());
  const auto backend = c10::make_intrusive<detail::TorchBackend>(
      std::make_shared<detail::BackendJob>(*store, world.rank(), world.size(), 2min), world.size(),
      2min);
  const auto own = [&] {
    return torch::full({3}, static_cast<float>(2 * world.rank()), world.device());
  };

  TensorVector averaged{own()};
  const auto future = backend->allreduce(averaged, {.reduceOp = c10d::ReduceOp::AVG})->getFuture();
  world.all_reduce(own());  // The World's calls go on beside it.
  future->waitAndThrow();
  EXPECT_TRUE(same_values(future->value().toTensorVector()[0], torch::full({3}, world.size() - 1)));

  // Only the last call is waited for, and that one reads the result of the one before it.
  TensorVector unwaited{own()};
  at::Tensor whole = own();
  at::Tensor shard = torch::empty({1}, world.device());
  backend->allreduce(unwaited, {.reduceOp = c10d::ReduceOp::AVG});
  backend->_reduce_scatter_base(shard, whole, {.reduceOp = c10d::ReduceOp::AVG});
  backend->_allgather_base(whole, shard, {})->wait();
  EXPECT_TRUE(same_values(torch::cat({unwaited[0], whole}), torch::full({6}, world.size() - 1)));

  // Each rank sends before it receives.
  TensorVector sent{own()};
  TensorVector received{own()};
  const Rank previous = (world.rank() + world.size() - 1) % world.size();
  backend->startCoalescing();
  backend->send(sent, (world.rank() + 1) % world.size(), 0);
  backend->recv(received, previous, 0);
  backend->endCoalescing()->wait();
  EXPECT_TRUE(same_values(received[0], torch::full({3}, 2 * previous)));

  const auto pair = backend->split(store, {2, 0}, backend->getBackendOptions());
  EXPECT_EQ(pair == nullptr, world.rank() == 1);
  if (pair) {
    TensorVector shared{own()};
    pair->broadcast(shared, {.rootRank = 0})->wait();
    EXPECT_TRUE(same_values(shared[0], torch::full({3}, 4)));
    pair->shutdown();
    EXPECT_THROW(pair->barrier({}), c10::DistBackendError);
  }
  backend->barrier({.asyncOp = false})->wait();
  backend->shutdown();
  EXPECT_THROW(backend->barrier({}), c10::DistBackendError);
}

}  // namespace stretto::testing
