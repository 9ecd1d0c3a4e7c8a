// The part of libcuda.so.1 that Stretto calls.
#include <bit>
#include <cstdlib>
#include <cstring>

#include <cuda.h>
#include <fmt/format.h>
#include <unistd.h>

#include "tests/gpu/double/control.hpp"
#include "tests/gpu/double/machine.hpp"

namespace stretto::gpu_double {
namespace {

thread_local std::vector<int> contexts;

struct {
  std::int64_t made = 0;
  std::int64_t first_dropped = 0;
  std::int64_t dropped = 0;
} waits;

constexpr int highest_priority = -5;

std::int64_t setting(const char* variable, std::int64_t usual) {
  const char* value = std::getenv(variable);
  return value ? std::stoll(value) : usual;
}

Point& point_of(CUevent event) { return *reinterpret_cast<Point*>(event); }

}  // namespace

int current_gpu() {
  if (contexts.empty()) reject("a call was made with no current context");
  return contexts.back();
}

Stream& stream_of(const Machine::Lock& machine, void* handle) {
  Stream& stream = handle ? *static_cast<Stream*>(handle) : machine->stream(current_gpu());
  if (stream.gpu != current_gpu()) reject("a stream was used in another GPU's context");
  return stream;
}

std::vector<std::string> take_host_waits() {
  return std::exchange(Machine::Lock()->host_waits, {});
}

std::size_t pinned_bytes() { return Machine::Lock()->memory.pinned_bytes(); }

void drop_waits(std::int64_t first, std::int64_t count) {
  const Machine::Lock machine;
  waits = {0, first, count};
}

std::int64_t count_waits() {
  const Machine::Lock machine;
  return waits.made;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  return *text = "the double refused", CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return *count = gpu_count, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return index < gpu_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice /*device*/) {
  return std::strncpy(name, "GPU double", room), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  if (attribute != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return CUDA_ERROR_INVALID_VALUE;
  return *value = static_cast<int>(setting(generation_variable, 9)), CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* address, int room, CUdevice device) {
  return std::strncpy(address, fmt::format("FFFF:0{}:00.0", device).c_str(), room), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* is_active) {
  return *is_active = Machine::Lock()->context_holders.at(device) > 0 ? 1 : 0, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const Machine::Lock machine;
  ++machine->context_holders.at(device);
  machine->opened.insert(device);
  return *context = std::bit_cast<CUcontext>(std::intptr_t{device} + 1), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  if (--Machine::Lock()->context_holders.at(device) < 0) reject("a context was released twice");
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(static_cast<int>(std::bit_cast<std::intptr_t>(context)) - 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* /*context*/) {
  return current_gpu(), contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  Machine::Lock machine;
  for (const Point& end : machine->ends_of(current_gpu())) {
    machine.wait_until([&] { return Machine::advance(end); });
    machine->synchronised(end, "cuCtxSynchronize");
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  return current_gpu(), *lowest = 0, *highest = highest_priority, CUDA_SUCCESS;
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return current_gpu(), *free = *total = setting(free_bytes_variable, 80'000'000'000), CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* address, std::size_t bytes, unsigned /*flags*/) {
  const Machine::Lock machine;
  machine->host_waits.emplace_back("cuMemHostRegister");
  return current_gpu(), machine->memory.pin(address, bytes), CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* address) {
  return current_gpu(), Machine::Lock()->free_cached(address), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  const Machine::Lock machine;
  machine->host_waits.emplace_back("cuMemAlloc");
  return *address = machine->memory.allocate(bytes, current_gpu())->address, CUDA_SUCCESS;
}

// The real one waits for the GPU. Here, work that is queued keeps the bytes instead.
CUresult cuMemFree(CUdeviceptr address) {
  const Machine::Lock machine;
  machine->host_waits.emplace_back("cuMemFree");
  return machine->memory.release(std::bit_cast<void*>(address)), CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  const Machine::Lock machine;
  machine->copy(stream_of(machine, stream), std::bit_cast<void*>(to), std::bit_cast<void*>(from),
                bytes);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  if (priority > highest_priority) reject("a stream would queue behind the model's kernels");
  if (flags != CU_STREAM_NON_BLOCKING) reject("a stream would take turns with the default one");
  *stream = reinterpret_cast<CUstream>(&Machine::Lock()->create_stream(current_gpu()));
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream /*stream*/) { return CUDA_SUCCESS; }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  const Machine::Lock machine;
  const std::int64_t place = waits.made++ - waits.first_dropped;
  if (place < 0 || place >= waits.dropped)
    machine->wait(stream_of(machine, stream), point_of(event));
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return current_gpu(), *event = reinterpret_cast<CUevent>(new Point), CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return delete &point_of(event), CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Machine::Lock machine;
  return point_of(event) = machine->record(stream_of(machine, stream)), CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* /*mode*/) { return CUDA_SUCCESS; }

CUresult cuEventQuery(CUevent event) {
  const char* stopped = std::getenv(stop_variable);
  if (stopped && access(stopped, F_OK) == 0) return CUDA_ERROR_NOT_READY;
  return Machine::Lock()->query(point_of(event)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  Machine::Lock machine;
  machine.wait_until([&] { return Machine::advance(point_of(event)); });
  return machine->synchronised(point_of(event), "cuEventSynchronize"), CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace stretto::gpu_double
