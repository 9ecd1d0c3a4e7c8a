#include "tests/gpu/double/torch_device.hpp"

#include <ATen/ATen.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/format.h>

#include "stretto/runtime/support/hash.hpp"

namespace stretto::gpu_double {
namespace {

thread_local c10::DeviceIndex current_index = 0;
/// Stream 0 is each device's default one.
thread_local std::array<c10::StreamId, gpu_count> current_streams{};

at::Device resolved(at::Device device) {
  return {device_type, device.has_index() ? device.index() : current_index};
}

void synchronise(const Point& point, const std::string& what) {
  Machine::Lock machine;
  machine.wait_until([&] { return Machine::advance(point); });
  machine->synchronised(point, what);
}

/// CUDA opens a context on every GPU that a thread is switched to. Only a guard's way back does
/// not.
void switch_to(c10::DeviceIndex index) {
  const Machine::Lock machine;
  if (!machine->opened.empty() && !machine->opened.contains(index)) {
    reject(fmt::format("a thread would open a context on GPU {}, which is another rank's", index));
  }
  current_index = index;
}

/// LibTorch's events switch to their own device, and then back.
void return_from_event() { switch_to(current_index); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  at::Device getDevice() const override { return {device_type, current_index}; }
  void setDevice(at::Device device) const override { switch_to(resolved(device).index()); }
  void uncheckedSetDevice(at::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  at::Device exchangeDevice(at::Device device) const override {
    const at::Device before = getDevice();
    return setDevice(device), before;
  }

  c10::Stream getDefaultStream(at::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolved(device));
  }
  c10::Stream getStream(at::Device device) const override {
    device = resolved(device);
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(device.index()));
  }
  c10::Stream getNewStream(at::Device device, int /*priority*/) const override {
    device = resolved(device);
    const std::size_t number = Machine::Lock()->create_stream(device.index()).number;
    return c10::Stream(c10::Stream::UNSAFE, device, static_cast<c10::StreamId>(number));
  }
  c10::Stream getStreamFromGlobalPool(at::Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return before;
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return stream.id() == 0 ? nullptr : &stream_of(Machine::Lock(), stream);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    gpu_double::synchronise(stream, "Stream::synchronize");
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*index*/,
              const c10::EventFlag /*flag*/) const override {
    return_from_event();
    const Machine::Lock machine;
    if (!*event) *event = new Point;
    *static_cast<Point*>(*event) = machine->record(stream_of(machine, stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    return_from_event();
    const Machine::Lock machine;
    if (event) machine->wait(stream_of(machine, stream), *static_cast<Point*>(event));
  }
  bool queryEvent(void* event) const override {
    return !event || Machine::Lock()->query(*static_cast<Point*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) synchronise(*static_cast<Point*>(event), "Event::synchronize");
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*index*/) const noexcept override {
    if (event) return_from_event();
    delete static_cast<Point*>(event);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    at::getDeviceAllocator(device_type)->recordStream(data, stream);
  }
};

void record_use(const void* address, const c10::Stream& stream) {
  const Machine::Lock machine;
  if (const auto block = machine->memory.find(address)) {
    block->recorded.insert(stream_of(machine, stream).number);
  }
}

/// The machine's lock guards it.
c10::CachingAllocator::Stat allocated_bytes;

struct GpuAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    const Machine::Lock machine;
    const at::Device device(device_type, current_index);
    void* const address = machine->allocate_cached(bytes, &current_stream(machine, device));
    allocated_bytes.increase(bytes);
    return {address, address, &release, device};
  }
  static void release(void* address) {
    const Machine::Lock machine;
    allocated_bytes.decrease(machine->memory.find(address)->contents.bytes);
    machine->free_cached(address);
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    const Machine::Lock machine;
    machine->copy(current_stream(machine, device_type), to, from, bytes);
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_use(data.get(), stream);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    const Machine::Lock machine;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes.fill(allocated_bytes);
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override { allocated_bytes.reset_peak(); }
};

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* const address = Machine::Lock()->allocate_cached(bytes, nullptr);
    return {address, address, [](void* data) { Machine::Lock()->free_cached(data); }, at::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void* address, void* /*context*/, c10::Stream stream) override {
    return record_use(address, stream), true;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

/// As CUDA's, its state is a seed and an offset.
class Counter final : public c10::GeneratorImpl {
 public:
  explicit Counter(at::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(std::uint64_t seed) override { state_ = {seed, 0}; }
  std::uint64_t current_seed() const override { return state_[0]; }
  std::uint64_t seed() override { return state_[0]; }
  void set_offset(std::uint64_t offset) override { state_[1] = offset; }
  std::uint64_t get_offset() const override { return state_[1]; }
  void set_state(const c10::TensorImpl& state) override {
    TORCH_CHECK(state.is_cpu() && state.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(state_.data(), state.data(), sizeof state_);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor state = at::empty({sizeof state_}, at::kByte);
    std::memcpy(state.data_ptr(), state_.data(), sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  Counter* clone_impl() const override {
    auto* const copy = new Counter(device());
    copy->state_ = state_;
    return copy;
  }

  std::array<std::uint64_t, 2> state_{c10::default_rng_seed_val, 0};
};

struct Hooks final : at::PrivateUse1HooksInterface {
  Hooks() {
    for (c10::DeviceIndex index = 0; index < gpu_count; ++index) {
      generators.push_back(getNewGenerator(index));
    }
  }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return gpu_count; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return Machine::Lock()->context_holders.at(index) > 0;
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Counter>(resolved({device_type, index}));
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generators.at(resolved({device_type, index}).index());
  }
  at::Allocator* getPinnedMemoryAllocator() const override {
    return at::getHostAllocator(device_type);
  }
  bool isPinnedPtr(const void* data) const override {
    return Machine::Lock()->memory.find(data) != nullptr;
  }

  std::vector<at::Generator> generators;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const bool is_registered = [] {
  c10::register_privateuse1_backend("gpu");
  c10::impl::registerDeviceGuard(device_type, new Guard);
  c10::SetAllocator(device_type, new GpuAllocator);
  at::setHostAllocator(device_type, new PinnedAllocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(device_type);
  return true;
}();

}  // namespace

Stream& stream_of(const Machine::Lock& machine, const c10::Stream& stream) {
  return machine->stream(stream.id() == 0 ? stream.device_index() : stream.id());
}

Stream& current_stream(const Machine::Lock& machine, at::Device device) {
  return stream_of(machine, Guard().getStream(device));
}

void synchronise(const c10::Stream& stream, const std::string& what) {
  const Point point = [&] {
    const Machine::Lock machine;
    return machine->record(stream_of(machine, stream));
  }();
  synchronise(point, stream.id() == 0 ? what : what + " on a side stream");
}

std::uint64_t draw_seed(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == device_type, "Expected a GPU's generator");
  c10::GeneratorImpl& counter = *generator.unsafeGetGeneratorImpl();
  const std::scoped_lock lock(counter.mutex_);
  counter.set_offset(counter.get_offset() + 4);
  return detail::hash_of(counter.current_seed(), counter.get_offset());
}

}  // namespace stretto::gpu_double
