#include "stretto/transports/cuda/api.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

// cuda.h renames some functions to their current version, which is the symbol to look for.
#define STRETTO_QUOTE(text) #text
#define STRETTO_SYMBOL(library, function) \
  (library).find<decltype(&(function))>(STRETTO_QUOTE(function))

namespace stretto::detail::inline transports {
namespace {

class Library {
 public:
  /// A copy that LibTorch has already loaded is found first.
  Library(const char* title, const char* file)
      : title_(title), handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw UsageError(fmt::format("{} ({}) could not be loaded", title, file));
  }

  template <class Function>
  Function find(const char* name) const {
    void* const address = dlsym(handle_, name);
    if (!address) throw UsageError(fmt::format("{} is too old: it has no {}", title_, name));
    return reinterpret_cast<Function>(address);
  }

 private:
  const char* title_;
  void* handle_;
};

void load_driver(CudaApi& api) {
  const Library cuda("the NVIDIA driver", "libcuda.so.1");
  api.init = STRETTO_SYMBOL(cuda, cuInit);
  api.error_text = STRETTO_SYMBOL(cuda, cuGetErrorString);
  api.count_devices = STRETTO_SYMBOL(cuda, cuDeviceGetCount);
  api.get_device = STRETTO_SYMBOL(cuda, cuDeviceGet);
  api.name_device = STRETTO_SYMBOL(cuda, cuDeviceGetName);
  api.attribute_of = STRETTO_SYMBOL(cuda, cuDeviceGetAttribute);
  api.locate_device = STRETTO_SYMBOL(cuda, cuDeviceGetPCIBusId);
  api.query_context = STRETTO_SYMBOL(cuda, cuDevicePrimaryCtxGetState);
  api.retain_context = STRETTO_SYMBOL(cuda, cuDevicePrimaryCtxRetain);
  api.release_context = STRETTO_SYMBOL(cuda, cuDevicePrimaryCtxRelease);
  api.push_context = STRETTO_SYMBOL(cuda, cuCtxPushCurrent);
  api.pop_context = STRETTO_SYMBOL(cuda, cuCtxPopCurrent);
  api.synchronize = STRETTO_SYMBOL(cuda, cuCtxSynchronize);
  api.priority_range = STRETTO_SYMBOL(cuda, cuCtxGetStreamPriorityRange);
  api.measure_memory = STRETTO_SYMBOL(cuda, cuMemGetInfo);
  api.pin = STRETTO_SYMBOL(cuda, cuMemHostRegister);
  api.unpin = STRETTO_SYMBOL(cuda, cuMemHostUnregister);
  api.allocate = STRETTO_SYMBOL(cuda, cuMemAlloc);
  api.free = STRETTO_SYMBOL(cuda, cuMemFree);
  api.copy = STRETTO_SYMBOL(cuda, cuMemcpyAsync);
  api.create_stream = STRETTO_SYMBOL(cuda, cuStreamCreateWithPriority);
  api.destroy_stream = STRETTO_SYMBOL(cuda, cuStreamDestroy);
  api.wait_event = STRETTO_SYMBOL(cuda, cuStreamWaitEvent);
  api.create_event = STRETTO_SYMBOL(cuda, cuEventCreate);
  api.destroy_event = STRETTO_SYMBOL(cuda, cuEventDestroy);
  api.record_event = STRETTO_SYMBOL(cuda, cuEventRecord);
  api.query_event = STRETTO_SYMBOL(cuda, cuEventQuery);
  api.exchange_capture_mode = STRETTO_SYMBOL(cuda, cuThreadExchangeStreamCaptureMode);
}

void load_nccl(CudaApi& api) {
  const Library nccl("NCCL", "libnccl.so.2");
  api.nccl_version = STRETTO_SYMBOL(nccl, ncclGetVersion);
  api.nccl_error_text = STRETTO_SYMBOL(nccl, ncclGetErrorString);
  api.nccl_last_error = STRETTO_SYMBOL(nccl, ncclGetLastError);
  api.make_id = STRETTO_SYMBOL(nccl, ncclGetUniqueId);
  api.create_communicator = STRETTO_SYMBOL(nccl, ncclCommInitRankConfig);
  api.poll_communicator = STRETTO_SYMBOL(nccl, ncclCommGetAsyncError);
  api.abort_communicator = STRETTO_SYMBOL(nccl, ncclCommAbort);
  api.start_group = STRETTO_SYMBOL(nccl, ncclGroupStart);
  api.end_group = STRETTO_SYMBOL(nccl, ncclGroupEnd);
  api.all_gather = STRETTO_SYMBOL(nccl, ncclAllGather);
  api.reduce_scatter = STRETTO_SYMBOL(nccl, ncclReduceScatter);
  api.all_reduce = STRETTO_SYMBOL(nccl, ncclAllReduce);
  api.broadcast = STRETTO_SYMBOL(nccl, ncclBroadcast);
  api.reduce = STRETTO_SYMBOL(nccl, ncclReduce);
  api.send = STRETTO_SYMBOL(nccl, ncclSend);
  api.receive = STRETTO_SYMBOL(nccl, ncclRecv);
}

}  // namespace

void CudaApi::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  error_text(result, &text);
  throw Error(fmt::format("CUDA could not {}: {}", action, text ? text : "unknown error"));
}

void CudaApi::check(ncclResult_t result, std::string_view action) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string_view detail = nccl_last_error(nullptr);
  const std::string message =
      fmt::format("NCCL could not {}: {}{}{}", action, nccl_error_text(result),
                  detail.empty() ? "" : ": ", detail.substr(0, detail.find('\n')));
  if (result == ncclRemoteError) throw PeerError(message);
  throw Error(result == ncclUnhandledCudaError ? message + nccl_advice : message);
}

CudaApi load_cuda_api() {
  CudaApi api{};
  load_driver(api);
  load_nccl(api);
  return api;
}

}  // namespace stretto::detail::inline transports
