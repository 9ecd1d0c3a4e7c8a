#include "stretto/tensors/rank_context.hpp"

#include <ATen/Context.h>
#include <fmt/format.h>

#include "stretto/actors/rank/rank_process.hpp"
#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/tensors/torch_internals.hpp"
#include "stretto/tensors/versions.hpp"
#include "stretto/transports/cuda/nvrtc.hpp"

namespace stretto::detail::inline tensors {
namespace {

/// A wait for what is there already takes less.
constexpr Duration shortest_traced_wait = std::chrono::microseconds(5);

std::optional<std::string> gpu_obstacle(DeviceChoice choice) {
  if (choice == DeviceChoice::cpu) return std::nullopt;
  if (!at::getAccelerator()) return "this LibTorch was built without CUDA";
  if (at::accelerator::deviceCount() == 0) return "LibTorch finds no GPU: is the driver loaded?";
  return std::nullopt;
}

at::Device device_of(const Device& device) {
  if (device.memory() == MemoryKind::host) return at::kCPU;
  return {*at::getAccelerator(), static_cast<at::DeviceIndex>(device.index())};
}

}  // namespace

RankContext::RankContext(const WorldOptions& options)
    : runtime_(options.device, gpu_obstacle(options.device), libtorch_versions()),
      device_(device_of(runtime_.device())),
      shares_nccl_(!device().is_cpu() && !options.is_only_nccl_user) {
  adopt_thread();
  // cuDNN's attention would throw without it. LibTorch has other fused kernels.
  if (device().is_cuda() && !load_nvrtc()) at::globalContext().setSDPUseCuDNN(false);
}

RankContext::RankContext(const ExternalRank& backend_rank, KeyValueStore& store)
    : runtime_(backend_rank, store, libtorch_versions()),
      device_(at::Device(at::kCPU)),
      shares_nccl_(true),
      takes_any_gpu_(true) {}

RankContext::RankContext(std::unique_ptr<RankProcess> process, const Credentials& credentials)
    : runtime_(std::move(process), credentials),
      device_(at::Device(at::kCPU)),
      shares_nccl_(false) {}

RankContext::~RankContext() {
  try {
    if (!left_ && std::uncaught_exceptions() > exceptions_at_start_) {
      throw Error("its program threw an exception; start it with stretto::run to see it here");
    }
    leave();
  } catch (...) {
    const bool had_left = left_;
    if (!fail(std::current_exception()) && had_left) {
      fmt::print(stderr, "stretto: {}\n", message_of(std::current_exception()));
    }
  }
}

void RankContext::leave() {
  if (!std::exchange(left_, true)) runtime_.leave();
}

bool RankContext::fail(const std::exception_ptr& cause) {
  left_ = true;
  return runtime_.fail(cause);
}

void RankContext::await_launches() {
  if (!shares_nccl_ || runtime_.scope().loop().is_current()) return;
  wait(submit([](Collectives& collectives) { return collectives.launched(); }));
}

void RankContext::adopt_thread() const {
  if (!device().is_cpu()) at::accelerator::setDeviceIndex(device().index());
}

Stream RankContext::current_stream() const {
  if (device().is_cpu()) return {};
  return {current_stream_on(device()).native_handle()};
}

std::shared_ptr<Event> RankContext::record_event() {
  return runtime_.device().record(current_stream());
}

void RankContext::take_gpu(at::Device gpu) {
  const std::scoped_lock lock(taking_gpu_);
  if (takes_any_gpu_ && device().is_cpu() && gpu.type() == at::getAccelerator()) {
    runtime_.add_gpu(gpu.index());
    device_ = gpu;
  }
  if (gpu != device()) {
    throw UsageError(
        fmt::format("a tensor is on {}, and this rank's device is {}", gpu.str(), device().str()));
  }
}

Buffer RankContext::to_buffer(const at::Tensor& tensor) {
  if (!tensor.is_cpu() && tensor.device() != device()) take_gpu(tensor.device());
  Buffer buffer = as_buffer(tensor);
  if (!tensor.is_cpu()) buffer.ready = record_event();
  return buffer;
}

Buffer RankContext::wait_on_stream(const Future<Buffer>& result) {
  Buffer buffer = wait(result);
  runtime_.device().wait(current_stream(), buffer.ready);
  return buffer;
}

bool RankContext::wait_for(const Future<>& future, Duration timeout) {
  const TimePoint start = begin_wait();
  const bool is_ready = future.wait_for(timeout);
  if (!future.error()) end_wait(start);
  return is_ready;
}

TimePoint RankContext::begin_wait() {
  runtime_.collectives().recorder().set_waiting(true);
  return runtime_.now();
}

// A wait that fails does not come here, so the record still shows it.
void RankContext::end_wait(TimePoint start) {
  runtime_.collectives().recorder().set_waiting(false);
  const TimePoint end = runtime_.now();
  waited_ += (end - start).count();
  if (end - start >= shortest_traced_wait)
    runtime_.timeline().record({"waiting", "wait", start, end});
}

}  // namespace stretto::detail::inline tensors
