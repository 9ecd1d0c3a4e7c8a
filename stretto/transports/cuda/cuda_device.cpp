#include "stretto/transports/cuda/cuda_device.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline transports {
namespace {

struct CudaEvent final : Event {
  ~CudaEvent() override {
    if (!handle) return;
    const CudaContext::Use use(*context);
    context->api().destroy_event(handle);
  }

  std::shared_ptr<const CudaContext> context;
  CUevent handle = nullptr;
  /// The memory that a copy reads.
  std::shared_ptr<void> source;
};

CUevent handle_of(const Event& event) { return dynamic_cast<const CudaEvent&>(event).handle; }

CUdeviceptr address_of(const void* data) { return std::bit_cast<CUdeviceptr>(data); }

}  // namespace

CudaContext::Use::Use(const CudaContext& context)
    : context_(context), is_pushed_(context.api_.push_context(context.handle_) == CUDA_SUCCESS) {}

CudaContext::Use::~Use() {
  CUcontext popped = nullptr;
  if (is_pushed_) context_.api_.pop_context(&popped);
}

CudaContext::CudaContext(const CudaApi& api, int index) : api_(api) {
  const std::string action = fmt::format("open GPU {}", index);
  api.check(api.get_device(&device_, index), action);
  std::array<char, 256> name{};
  api.check(api.name_device(name.data(), name.size() - 1, device_), action);
  name_ = name.data();
  api.check(api.attribute_of(&generation_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device_),
            action);
  std::array<char, 32> address{};
  api.check(api.locate_device(address.data(), address.size() - 1, device_), action);
  for (char& character : address) character = static_cast<char>(std::tolower(character));
  pci_address_ = address.data();
  api.check(api.retain_context(&handle_, device_), action);
}

CudaContext::~CudaContext() { api_.release_context(device_); }

CudaDevice::CudaDevice(const CudaApi& api, int index, bool nccl_orders_launches)
    : context_(std::make_shared<CudaContext>(api, index)),
      api_(context_->api()),
      index_(index),
      nccl_orders_launches_(nccl_orders_launches) {}

CudaDevice::~CudaDevice() {
  const CudaContext::Use use(*context_);
  for (CUstream stream : streams_) api_.destroy_stream(stream);
}

Buffer CudaDevice::allocate(std::size_t bytes) {
  if (bytes == 0) return {.kind = MemoryKind::device};  // The driver refuses it.
  const CudaContext::Use use(*context_);
  CUdeviceptr address = 0;
  api_.check(api_.allocate(&address, bytes),
             fmt::format("allocate {} bytes on GPU {}", bytes, index_));
  auto* const data = std::bit_cast<std::byte*>(address);
  const std::scoped_lock lock(mutex_);
  peak_bytes_ = std::max(peak_bytes_.load(), *held_bytes_ += bytes);
  const auto release = [context = context_, held = held_bytes_, bytes](void* memory) {
    *held -= bytes;
    const CudaContext::Use again(*context);
    context->api().free(address_of(memory));
  };
  return {.data = data, .bytes = bytes, .kind = MemoryKind::device, .owner = {data, release}};
}

std::uint64_t CudaDevice::free_bytes() const {
  const CudaContext::Use use(*context_);
  std::size_t free = 0;
  std::size_t total = 0;
  api_.check(api_.measure_memory(&free, &total), "measure its free memory");
  return free;
}

Buffer CudaDevice::pin(Buffer memory) {
  if (memory.bytes == 0) return memory;
  const CudaContext::Use use(*context_);
  api_.check(api_.pin(memory.data, memory.bytes, 0),
             fmt::format("pin {} bytes of host memory", memory.bytes));
  const auto unpin = [context = context_, owner = memory.owner](void* start) {
    const CudaContext::Use again(*context);
    context->api().synchronize();
    context->api().unpin(start);
  };
  memory.owner = {memory.data, unpin};
  return memory;
}

// A collective's few blocks would otherwise queue behind the model's many, while peers wait.
Stream CudaDevice::create_stream() {
  const CudaContext::Use use(*context_);
  int lowest = 0;
  int highest = 0;
  api_.check(api_.priority_range(&lowest, &highest), "create a stream");
  CUstream stream = nullptr;
  // Any other kind takes turns with the default stream, on which LibTorch computes.
  api_.check(api_.create_stream(&stream, CU_STREAM_NON_BLOCKING, highest), "create a stream");
  const std::scoped_lock lock(mutex_);
  return {streams_.emplace_back(stream)};
}

std::shared_ptr<Event> CudaDevice::record(Stream stream, std::shared_ptr<void> source) {
  const CudaContext::Use use(*context_);
  auto event = std::make_shared<CudaEvent>();
  event->context = context_;
  event->source = std::move(source);
  api_.check(api_.create_event(&event->handle, CU_EVENT_DISABLE_TIMING), "create an event");
  api_.check(api_.record_event(event->handle, handle_of(stream)), "record an event");
  return event;
}

void CudaDevice::wait(Stream stream, const std::shared_ptr<Event>& event) {
  if (!event) return;
  const CudaContext::Use use(*context_);
  api_.check(api_.wait_event(handle_of(stream), handle_of(*event), 0), "wait for an event");
}

bool CudaDevice::has_happened(const std::shared_ptr<Event>& event) {
  if (!event) return true;
  const CudaContext::Use use(*context_);
  const CUresult state = api_.query_event(handle_of(*event));
  if (state != CUDA_ERROR_NOT_READY) api_.check(state, "finish its work");
  return state == CUDA_SUCCESS;
}

Buffer CudaDevice::copy(const Buffer& from, Buffer to, Stream stream) {
  invariant(from.bytes == to.bytes, "a copy's buffers are of one size");
  wait(stream, from.ready);
  wait(stream, to.ready);
  if (from.bytes > 0 && from.data != to.data) {
    const CudaContext::Use use(*context_);
    api_.check(api_.copy(address_of(to.data), address_of(from.data), from.bytes, handle_of(stream)),
               "copy memory");
  }
  to.ready = record(stream, from.owner);
  return to;
}

}  // namespace stretto::detail::inline transports
