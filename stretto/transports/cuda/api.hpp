// All that Stretto calls in the CUDA driver and in NCCL. Nothing links either library. The table is
// filled at run time, so a build works where they are missing, and tests can replace them.
#pragma once

#include <string>
#include <string_view>

#include <cuda.h>
#include <nccl.h>

namespace stretto::detail::inline transports {

struct CudaApi {
  decltype(&cuInit) init;
  decltype(&cuGetErrorString) error_text;
  decltype(&cuDeviceGetCount) count_devices;
  decltype(&cuDeviceGet) get_device;
  decltype(&cuDeviceGetName) name_device;
  decltype(&cuDeviceGetAttribute) attribute_of;
  decltype(&cuDeviceGetPCIBusId) locate_device;
  decltype(&cuDevicePrimaryCtxGetState) query_context;
  decltype(&cuDevicePrimaryCtxRetain) retain_context;
  decltype(&cuDevicePrimaryCtxRelease) release_context;
  decltype(&cuCtxPushCurrent) push_context;
  decltype(&cuCtxPopCurrent) pop_context;
  decltype(&cuCtxSynchronize) synchronize;
  decltype(&cuCtxGetStreamPriorityRange) priority_range;
  decltype(&cuMemGetInfo) measure_memory;
  decltype(&cuMemHostRegister) pin;
  decltype(&cuMemHostUnregister) unpin;
  decltype(&cuMemAlloc) allocate;
  decltype(&cuMemFree) free;
  decltype(&cuMemcpyAsync) copy;
  decltype(&cuStreamCreateWithPriority) create_stream;
  decltype(&cuStreamDestroy) destroy_stream;
  decltype(&cuStreamWaitEvent) wait_event;
  decltype(&cuEventCreate) create_event;
  decltype(&cuEventDestroy) destroy_event;
  decltype(&cuEventRecord) record_event;
  decltype(&cuEventQuery) query_event;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;

  decltype(&ncclGetVersion) nccl_version;
  decltype(&ncclGetErrorString) nccl_error_text;
  decltype(&ncclGetLastError) nccl_last_error;
  decltype(&ncclGetUniqueId) make_id;
  decltype(&ncclCommInitRankConfig) create_communicator;
  decltype(&ncclCommGetAsyncError) poll_communicator;
  decltype(&ncclCommAbort) abort_communicator;
  decltype(&ncclGroupStart) start_group;
  decltype(&ncclGroupEnd) end_group;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclReduceScatter) reduce_scatter;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclBroadcast) broadcast;
  decltype(&ncclReduce) reduce;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;

  /// Added to the message when a call to CUDA fails inside NCCL.
  std::string nccl_advice;

  // These throw on a failure, which ncclInProgress is not. `action` completes "could not ...".
  void check(CUresult result, std::string_view action) const;
  void check(ncclResult_t result, std::string_view action) const;
};

/// The installed libraries, which stay loaded. Throws UsageError, which says what is missing.
CudaApi load_cuda_api();

}  // namespace stretto::detail::inline transports
