#include "stretto/tensors/rank_context.hpp"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/tensors/versions.hpp"
#include "stretto/transports/cuda/nvrtc.hpp"

namespace stretto::detail {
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

Site::Site(const WorldOptions& options)
    : node_(options.device, gpu_obstacle(options.device), libtorch_versions()),
      device_(device_of(node_.device())),
      shares_nccl_(!device_.is_cpu() && !options.is_only_nccl_user) {
  adopt_thread();
  // cuDNN's attention would throw without it. LibTorch has other fused kernels.
  if (device_.is_cuda() && !load_nvrtc()) at::globalContext().setSDPUseCuDNN(false);
}

Site::~Site() {
  try {
    if (!left_ && std::uncaught_exceptions() > exceptions_at_start_) {
      throw Error("its program threw an exception; start it with stretto::run to see it here");
    }
    leave();
  } catch (...) {
    const bool had_left = left_;
    if (!fail(std::current_exception()) && had_left) {
      fmt::print(stderr, "stretto: {}\n", describe(std::current_exception()));
    }
  }
}

void Site::leave() {
  if (!std::exchange(left_, true)) node_.leave();
}

bool Site::fail(const std::exception_ptr& cause) {
  left_ = true;
  return node_.fail(cause);
}

void Site::await_launches() {
  if (shares_nccl_) wait(submit([](Collectives& collectives) { return collectives.launched(); }));
}

void Site::adopt_thread() const {
  if (!device_.is_cpu()) at::accelerator::setDeviceIndex(device_.index());
}

Stream Site::current_stream() const {
  if (device_.is_cpu()) return {};
  return {c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).native_handle()};
}

std::shared_ptr<Event> Site::now() { return node_.device().record(current_stream()); }

Buffer Site::lend(const at::Tensor& tensor) {
  if (!tensor.is_cpu() && tensor.device() != device_) {
    throw UsageError(fmt::format("a tensor is on {}, and this rank's device is {}",
                                 tensor.device().str(), device_.str()));
  }
  Buffer buffer = as_buffer(tensor);
  if (!tensor.is_cpu()) buffer.ready = now();
  return buffer;
}

Buffer Site::receive(const Future<Buffer>& result) {
  Buffer buffer = wait(result);
  node_.device().wait(current_stream(), buffer.ready);
  return buffer;
}

TimePoint Site::begin_wait() {
  node_.collectives().recorder().set_waiting(true);
  return std::chrono::steady_clock::now();
}

// A wait that fails does not come here, so the record still shows it.
void Site::end_wait(TimePoint start) {
  node_.collectives().recorder().set_waiting(false);
  const TimePoint end = std::chrono::steady_clock::now();
  waited_ += (end - start).count();
  if (end - start >= shortest_traced_wait) node_.timeline().record({"waiting", "wait", start, end});
}

}  // namespace stretto::detail
