// That the double is as strict as the other tests count on.
#include <thread>

#include "stretto/transports/cuda/cuda_device.hpp"
#include "tests/transports/gpu_cluster.hpp"

namespace stretto::detail {
namespace {

/// Two GPUs that share two communicators, called by hand.
class GpuDouble : public testing::Test {
 protected:
  struct Side {
    std::unique_ptr<Device> device;
    Stream stream;
    Buffer memory;
    std::array<ncclComm_t, 2> communicators;
  };

  GpuDouble() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    prepare_gpu_double();
  }

  void connect() {
    for (int rank = 0; rank < 2; ++rank) {
      auto device = open_cuda_device({.index = rank});
      sides[rank] = {nullptr, device->create_stream(), device->allocate(16)};
      sides[rank].device = std::move(device);
    }
    for (int which = 0; which < 2; ++which) {
      ncclUniqueId id{};
      api.make_id(&id);
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      for (int rank = 0; rank < 2; ++rank) {
        const auto use = enter(rank);
        api.create_communicator(&sides[rank].communicators[which], 2, id, rank, &config);
      }
      for (int rank = 0; rank < 2; ++rank) settle(rank, which);
    }
  }

  CudaContext::Use enter(int rank) {
    return CudaContext::Use(*dynamic_cast<CudaDevice&>(*sides[rank].device).context());
  }

  void settle(int rank, int which) {
    const auto use = enter(rank);
    for (ncclResult_t state = ncclInProgress; state != ncclSuccess;) {
      api.poll_communicator(sides[rank].communicators[which], &state);
    }
  }

  ncclResult_t start_sum(int rank, int which, std::size_t count = 4, std::size_t shift = 0) {
    const Side& side = sides[rank];
    const auto use = enter(rank);
    return api.all_reduce(side.memory.data, side.memory.data + shift, count, ncclUint8, ncclSum,
                          side.communicators[which], handle_of(side.stream));
  }

  void sum(int rank, int which, std::size_t count = 4) {
    start_sum(rank, which, count);
    settle(rank, which);
  }

  void send(int rank) {
    const Side& side = sides[rank];
    const auto use = enter(rank);
    api.send(side.memory.data, 4, ncclUint8, 1 - rank, side.communicators[0],
             handle_of(side.stream));
    settle(rank, 0);
  }

  /// Whether both streams come to their ends.
  bool drains() {
    std::array<bool, 2> has_ended{};
    for (int turn = 0; turn < 100; ++turn) {
      Side& side = sides[turn % 2];
      has_ended[turn % 2] |= side.device->has_happened(side.device->record(side.stream));
    }
    return has_ended[0] && has_ended[1];
  }

  const CudaApi api = load_cuda_api();
  std::array<Side, 2> sides;
};

#define EXPECT_REJECTED(calls, words) EXPECT_DEATH((connect(), calls), words)

TEST_F(GpuDouble, RejectsCallsThatDoNotMeet) {
  EXPECT_REJECTED((sum(0, 0, 4), sum(1, 0, 8), drains()), "calls differ");
  EXPECT_REJECTED((sum(0, 0), sum(0, 1), sum(1, 1), sum(1, 0), drains()), "different orders");
  EXPECT_REJECTED((send(0), send(1), drains()), "not in one group");
  EXPECT_EXIT((connect(), sum(0, 0), sum(0, 1), sum(1, 0), sum(1, 1), std::_Exit(drains() ? 7 : 0)),
              testing::ExitedWithCode(7), "");
}

TEST_F(GpuDouble, RejectsMisuseByOneRank) {
  EXPECT_REJECTED(start_sum(0, 0, 4, 2), "overlap");
  EXPECT_REJECTED(start_sum(0, 0, 17), "past its end");
  EXPECT_REJECTED(std::jthread([this] { sum(0, 0); }), "second thread");
  const auto start_late = [this] {
    while (start_sum(0, 0) != ncclInProgress) continue;
  };
  EXPECT_REJECTED((start_late(), start_sum(0, 1)), "another is in progress");
  EXPECT_REJECTED((start_late(), sides[0].device->record(sides[0].stream)), "overtook");
  EXPECT_REJECTED((sum(0, 1), api.abort_communicator(sides[0].communicators[0])),
                  "outside a group");
}

TEST_F(GpuDouble, ACopyRunsOnlyWhenItIsAskedFor) {
  const auto device = open_cuda_device({.index = 0});
  const Stream stream = device->create_stream();
  const Buffer copy =
      device->copy(upload(*device, stream, buffer_of<int>({5})), buffer_of<int>({0}), stream);
  EXPECT_EQ(copy.as<int>()[0], 0);
  while (!device->has_happened(copy.ready)) continue;
  EXPECT_EQ(copy.as<int>()[0], 5);
}

}  // namespace
}  // namespace stretto::detail
