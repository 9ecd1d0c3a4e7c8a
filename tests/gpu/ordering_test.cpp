// On the GPU double: when the host waits, that streams wait for each other, and that no wait hangs.
#include <thread>

#include <c10/core/AutogradState.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "stretto/strategies/sync_batch_norm.hpp"
#include "stretto/tensors/staging.hpp"
#include "stretto/training/checkpointer.hpp"
#include "stretto/training/summary_writer.hpp"
#include "stretto/transports/cuda/cuda_device.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/strategies/split_model.hpp"

namespace stretto::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Not;

constexpr auto reading_the_result = "Stream::synchronize";

/// The first step also allocates, connects and checks. The host's waits in the third.
std::vector<std::string> waits_in(const std::function<void()>& step) {
  step();
  step();
  gpu_double::take_host_waits();
  step();
  return gpu_double::take_host_waits();
}

// Unlike token_loss, it counts without reading the targets.
void run_tokens(Engine& engine) {
  engine.run(token_batch(3), [&](const Tensors& outputs, const Tensors& targets) {
    return Loss{split_cross_entropy(engine.mesh().tensor, outputs[0], targets[0]), 1};
  });
  engine.step();
}

TEST(GpuOrdering, AStepWaitsForTheGpuOnlyToReadItsResult) {
  on_gpu_ranks(4, [](World& world) {
    for (const EngineOptions& options :
         {EngineOptions{.sharding = Sharding::ddp},
          {.sharding = Sharding::zero1, .precision = Precision::fp16},
          {.sharding = Sharding::zero2, .pipeline = {2, PipelineSchedule::zero_bubble}},
          {.shard_group = 2, .precision = Precision::bf16, .recompute = true, .clip = 1, .seed = 1},
          {.pipeline = {2}, .tensor = {2, true}}}) {
      Engine engine(world, split_model(0.1), AdamW{}, options);
      EXPECT_THAT(waits_in([&] { run_tokens(engine); }), ElementsAre(reading_the_result));
    }

    const auto net = make([](Piece& self) {
      const auto norm = self.register_module("norm", SyncBatchNorm(width));
      return in_turn(
          {self.block("a"), [norm](auto x) { return norm->forward(x); }, self.block("b")});
    });
    Engine engine(world, *net, Sgd{.lr = 0.1});
    const auto step = [&] {
      if (world.rank() < 3)
        engine.backward(
            loss_of(net->forward(detail::upload(rows(2, world.rank()), world.device()))), 2);
      EXPECT_FALSE(engine.step().skipped);
    };
    EXPECT_THAT(waits_in(step), ElementsAre(reading_the_result));
  });
}

// With no tie, buffer or blocking copy, nothing else orders it.
TEST(GpuOrdering, TheFirstGatherFollowsTheSharding) {
  on_gpu_ranks(2, [](World& world) {
    const auto net = make([](Piece& self) { return self.block("a"); });
    const at::Tensor expected = net->forward(rows(2, 1));
    const Engine engine(world, *net, Sgd{.lr = 0.1});
    EXPECT_TRUE(net->forward(detail::upload(rows(2, 1), world.device())).cpu().allclose(expected));
  });
}

TEST(GpuOrdering, ASaveReadsBesideTheStreamThatComputes) {
  // Snapshots are due by the clock, and the first two wait while their memory is pinned.
  Job job = gpu_job(2);
  job.flags.insert(job.flags.end(), {"--snapshot-every", "off"});
  const Report report = launch(job, [](World& world) {
    Engine engine(world, split_model(), AdamW{});
    Checkpointer checkpointer(engine, {.folder = folder() / "saves", .every_steps = 1});
    checkpointer.restore();
    auto waits = waits_in([&] {
      run_tokens(engine);
      EXPECT_TRUE(checkpointer.step());
      checkpointer.save();
    });
    EXPECT_GT(std::erase(waits, "Stream::synchronize on a side stream"), 0);
    EXPECT_THAT(waits, ElementsAre(reading_the_result));
  });
  EXPECT_EQ(report.status, 0) << report.output;
}

TEST(GpuOrdering, ASnapshotIsCopiedAtOnceIntoMemoryThatStaysPinned) {
  Job job = gpu_job(2);
  job.max_restarts = 1;
  job.flags.insert(job.flags.end(), {"--snapshot-every", "1"});
  const Report report = launch(job, [](World& world) {
    Engine engine(world, split_model(), AdamW{});
    Checkpointer checkpointer(engine, {});
    checkpointer.restore();
    const auto step = [&] {
      EXPECT_TRUE(checkpointer.step());
      run_tokens(engine);  // Its update waits for the copy.
    };
    EXPECT_THAT(waits_in(step), ::testing::UnorderedElementsAre(
                                    "Stream::synchronize on a side stream", reading_the_result));
  });
  EXPECT_EQ(report.status, 0) << report.output;
  EXPECT_THAT(report.output, Not(HasSubstr("restarting")));
}

TEST(GpuOrdering, HistogramsWaitOnce) {
  on_gpu_ranks(2, [](World& world) {
    Engine engine(world, split_model(), AdamW{});
    SummaryWriter writer(world, folder() / "events");
    EXPECT_THAT(waits_in([&] { writer.add_parameter_histograms("weights", engine, 1); }),
                ElementsAre(reading_the_result));
  });
}

// Autograd runs the parameters' hooks on the stream that the engine was made on, and the units' on
// that of their forward.
TEST(GpuOrdering, AModelMayTrainOnAnotherStreamThanItsEngineWasMadeOn) {
  on_gpu_ranks(2, [](World& world) {
    const at::Device device = world.device();
    const c10::Stream usual = at::accelerator::getCurrentStream(device.index());
    const c10::Stream side = c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
    const auto train_on = [&](const c10::Stream& stream, Sharding sharding) {
      const auto net = make(three_blocks);
      Engine engine(world, *net, AdamW{.lr = 0.01}, {.sharding = sharding});
      const c10::StreamGuard guard(stream);
      usual.synchronize();
      History history;
      for (int step = 0; step < 3; ++step) {
        for (int pass = 0; pass < 2; ++pass) {
          const at::Tensor x = detail::upload(rows(2, step + pass + world.rank()), device);
          engine.backward(loss_of(net->forward(x)), 2);
        }
        history.steps.push_back(engine.step());
      }
      for (const auto& [name, shape] : engine.parameters()) {
        history.weights[name] = engine.get_parameter(name);
      }
      engine.finish();
      stream.synchronize();
      return history;
    };
    for (const Sharding sharding : all_modes) {
      expect_same(train_on(side, sharding), train_on(usual, sharding), 0);
    }
  });
}

/// As torch.distributed has one: it launches from the caller's thread, on the caller's stream.
class ForeignCommunicator {
 public:
  explicit ForeignCommunicator(const World& world) : context_(api_, world.device().index()) {
    const detail::CudaContext::Use use(context_);
    ncclUniqueId id{};
    api_.make_id(&id);
    world.broadcast(at::from_blob(&id, {sizeof id}, at::kByte), 0);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    api_.create_communicator(&handle_, world.size(), id, world.rank(), &config);
    settle();
  }

  void all_reduce(const at::Tensor& values) const {
    const detail::CudaContext::Use use(context_);
    api_.all_reduce(values.data_ptr(), values.data_ptr(), values.numel(), ncclFloat32, ncclMax,
                    handle_, nullptr);
    settle();
  }

 private:
  void settle() const {
    for (ncclResult_t state = ncclInProgress; state != ncclSuccess;) {
      api_.poll_communicator(handle_, &state);
    }
  }

  const detail::CudaApi api_ = detail::load_cuda_api();
  const detail::CudaContext context_;
  ncclComm_t handle_ = nullptr;
};

TEST(GpuOrdering, AProgramMayCallNcclItselfAtAnyPoint) {
  on_gpu_ranks(2, [](World& world) {
    // The double lets only one thread call a communicator.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    const ForeignCommunicator foreign(world);
    const at::Tensor mark = torch::full({1}, world.rank() + 1., world.device());
    const auto interject = [&](const at::Tensor& x) {
      foreign.all_reduce(mark);
      x.register_hook([&](const at::Tensor& /*gradient*/) { foreign.all_reduce(mark); });
      return x;
    };
    for (const Sharding sharding : all_modes) {
      const auto net = make([&](Piece& self) {
        return in_turn({self.block("a"), interject, self.block("b"), interject, self.block("c")});
      });
      Engine engine(world, *net, Sgd{.lr = 0.1}, {.sharding = sharding});
      for (int step = 0; step < 10; ++step) {
        engine.backward(loss_of(net->forward(detail::upload(rows(2, step), world.device()))), 2);
        foreign.all_reduce(mark);
        engine.step();
        foreign.all_reduce(mark);
        Pending sum = world.all_reduce_async(mark.clone());
        foreign.all_reduce(mark);
        EXPECT_EQ(sum.wait().item<float>(), 4);
      }
    }
  });
}

TEST(GpuOrdering, AThreadThatWouldOpenAnotherRanksGpuIsFound) {
  const Report report = launch(gpu_job(2), [](World& world) {
    detail::BackgroundReader reader(world.device());
    const at::Tensor x = torch::ones({4}, world.device());
    if (world.rank() == 1) std::jthread([&] { reader.read(x); });
    world.barrier();
  });
  EXPECT_THAT(report.output, HasSubstr("would open a context on GPU 0, which is another rank's"));
}

TEST(GpuOrdering, TheDoubleHasTheRulesOfCuda) {
  on_gpu_ranks(1, [](World& world) {
    const at::Tensor x = detail::upload(rows(2, 1), world.device());
    EXPECT_THAT([&] { return x + rows(2, 1); },
                ThrowsMessage<c10::Error>(HasSubstr("same device")));
    EXPECT_THAT(gpu_double::take_host_waits(), ElementsAre());
    EXPECT_TRUE((x * torch::tensor(2)).cpu().equal(rows(2, 1) * 2));
    EXPECT_NE(rows(2, 1).to(world.device(), /*non_blocking=*/true).sum().item<float>(), 0);
    EXPECT_THAT(
        gpu_double::take_host_waits(),
        ElementsAre("a copy to the host", "a copy from the host", "aten::_local_scalar_dense"));
  });
}

TEST(GpuOrdering, ALostWaitInEitherDirectionOrAnEarlyFreeIsFound) {
  for (const int wait : {0, 1}) {
    const Report report = launch(gpu_job(2), [wait](World& world) {
      const at::Tensor x = torch::ones({4}, world.device());
      gpu_double::drop_waits(wait);
      world.all_reduce(x);
      x.mul_(2);
    });
    EXPECT_THAT(report.output,
                HasSubstr(wait == 0 ? "a race: ncclAllReduce" : "a race: aten::mul"));
  }
  const Report report = launch(gpu_job(1), [](World& world) {
    const at::Tensor x = torch::ones({4}, world.device());
    at::accelerator::getCurrentStream(0).synchronize();
    const c10::StreamGuard beside(
        c10::impl::VirtualGuardImpl(x.device().type()).getNewStream(x.device()));
    x.mul_(2);
  });
  EXPECT_THAT(report.output, HasSubstr("memory was freed, and could be reused, while aten::mul"));
}

TEST(GpuOrdering, APeerThatFallsSilentEndsTheJobWithAReport) {
  Job job = gpu_job(2);
  *std::next(std::ranges::find(job.flags, "--stall-timeout")) = "3";
  const Report report = launch(job, [](World& world) {
    Engine engine(world, split_model(), AdamW{});
    run_tokens(engine);
    // Or one rank might still be in the last step's calls, and the report would say so.
    at::accelerator::getCurrentStream(world.device().index()).synchronize();
    world.barrier();
    if (world.rank() == 1) gpu_double::fall_silent(1);
    run_tokens(engine);
    ADD_FAILURE() << "a step ended without its peer";
  });
  EXPECT_EQ(report.status, 1) << report.output;
  EXPECT_THAT(report.cause, HasSubstr("waited 3 s in all_gather")) << report.output;
  EXPECT_THAT(report.output, Not(HasSubstr("GPU double")));
}

}  // namespace
}  // namespace stretto::testing
