#include "tests/transports/fake_cuda.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <ranges>
#include <utility>

#include <gtest/gtest.h>

namespace stretto::detail {
namespace {

using Bytes = std::vector<std::byte>;
using Inputs = std::map<int, Bytes>;
using Flag = std::shared_ptr<bool>;

FakeCuda* fake = nullptr;
thread_local std::vector<int> current_devices;

FakeCuda::Queue& queue(CUstream stream) { return *reinterpret_cast<FakeCuda::Queue*>(stream); }
Flag& flag(CUevent event) { return *reinterpret_cast<Flag*>(event); }
FakeCuda::Communicator& state(ncclComm_t handle) {
  return *reinterpret_cast<FakeCuda::Communicator*>(handle);
}
std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  return count * (type == ncclInt32 ? 4 : 1);
}

void expect_settled() {
  ASSERT_FALSE(current_devices.empty()) << "no context is current";
  for (const auto& communicator : fake->communicators) {
    if (communicator.device == current_devices.back()) EXPECT_EQ(communicator.polls_left, 0);
  }
}

Bytes read(const void* data, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  return {first, first + bytes};
}

void add_up(const Inputs& inputs, std::size_t first_byte, std::size_t bytes, void* out) {
  std::vector<std::uint32_t> sums(bytes / 4);
  for (const auto& [number, input] : inputs) {
    const auto* values = reinterpret_cast<const std::uint32_t*>(input.data() + first_byte);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
  }
  std::memcpy(out, sums.data(), bytes);
}

ncclResult_t collective(ncclComm_t handle, CUstream stream, const void* input, std::size_t bytes,
                        std::function<void(const Inputs&)> finish) {
  expect_settled();
  FakeCuda::Communicator& self = state(handle);
  const FakeCuda::Key key{self.id, -1, self.calls++};
  queue(stream).work.emplace_back([=, &self] {
    Inputs& inputs = fake->inputs[key];
    inputs.try_emplace(self.number, read(input, bytes));
    if (std::cmp_less(inputs.size(), self.size)) return false;
    finish(inputs);
    return true;
  });
  self.polls_left = 2;
  return ncclInProgress;
}

/// Nothing is buffered: the receiver adds a second input, which releases the sender.
ncclResult_t transfer(ncclComm_t handle, CUstream stream, int sender,
                      std::function<bool(Inputs&)> work) {
  FakeCuda::Communicator& self = state(handle);
  const FakeCuda::Key key{self.id, sender, fake->transfers[{self.id, sender, self.number}]++};
  fake->group.emplace_back([=] { return work(fake->inputs[key]); });
  fake->group_stream = &queue(stream);
  self.polls_left = 2;
  return ncclSuccess;
}

void fill_driver(CudaApi& api) {
  constexpr auto succeed = [](auto...) { return CUDA_SUCCESS; };
  api.release_context = succeed;
  api.destroy_stream = succeed;
  api.get_device = [](CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; };
  api.retain_context = [](CUcontext* context, CUdevice device) {
    *context = std::bit_cast<CUcontext>(std::intptr_t{device});
    return CUDA_SUCCESS;
  };
  api.push_context = [](CUcontext context) {
    current_devices.push_back(static_cast<int>(std::bit_cast<std::intptr_t>(context)));
    return CUDA_SUCCESS;
  };
  api.pop_context = [](CUcontext*) { return current_devices.pop_back(), CUDA_SUCCESS; };
  api.allocate = [](CUdeviceptr* address, std::size_t bytes) {
    return *address = std::bit_cast<CUdeviceptr>(std::calloc(bytes, 1)), CUDA_SUCCESS;
  };
  api.free = [](CUdeviceptr address) {
    return std::free(std::bit_cast<void*>(address)), CUDA_SUCCESS;
  };
  api.copy = [](CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
    queue(stream).work.emplace_back([=] {
      return std::memcpy(std::bit_cast<void*>(to), std::bit_cast<void*>(from), bytes), true;
    });
    return CUDA_SUCCESS;
  };
  api.create_stream = [](CUstream* stream, unsigned) {
    return *stream = reinterpret_cast<CUstream>(&fake->streams.emplace_back()), CUDA_SUCCESS;
  };
  api.create_event = [](CUevent* event, unsigned) {
    return *event = reinterpret_cast<CUevent>(new Flag(new bool(false))), CUDA_SUCCESS;
  };
  api.destroy_event = [](CUevent event) { return delete &flag(event), CUDA_SUCCESS; };
  api.record_event = [](CUevent event, CUstream stream) {
    expect_settled();
    queue(stream).work.emplace_back([happened = flag(event)] { return *happened = true; });
    return CUDA_SUCCESS;
  };
  api.wait_event = [](CUstream stream, CUevent event, unsigned) {
    queue(stream).work.emplace_back([happened = flag(event)] { return *happened; });
    return CUDA_SUCCESS;
  };
  api.query_event = [](CUevent event) {
    // The newest first, so that work which forgot to wait for an older stream reads too early.
    for (FakeCuda::Queue& stream : std::views::reverse(fake->streams)) {
      while (!stream.work.empty() && stream.work.front()()) stream.work.pop_front();
    }
    return *flag(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  };
}

void fill_communicators(CudaApi& api) {
  api.nccl_error_text = [](ncclResult_t) { return "it broke"; };
  api.nccl_last_error = [](ncclComm_t) { return ""; };
  api.make_id = [](ncclUniqueId* id) {
    return id->internal[0] = static_cast<char>(++fake->ids), ncclSuccess;
  };
  api.create_communicator = [](ncclComm_t* handle, int size, ncclUniqueId id, int number,
                               ncclConfig_t* config) {
    expect_settled();
    EXPECT_EQ(config->blocking, 0);
    fake->communicators.push_back(
        {static_cast<unsigned char>(id.internal[0]), size, number, current_devices.back(), 0, 3});
    *handle = reinterpret_cast<ncclComm_t>(&fake->communicators.back());
    return ncclInProgress;
  };
  api.poll_communicator = [](ncclComm_t handle, ncclResult_t* result) {
    ++fake->polls;
    int& left = state(handle).polls_left;
    left = std::max(left - 1, 0);
    *result = left > 0 ? ncclInProgress : fake->asynchronous_error;
    return ncclSuccess;
  };
  api.abort_communicator = [](ncclComm_t) { return ++fake->aborts, ncclSuccess; };
}

void fill_calls(CudaApi& api) {
  api.all_gather = [](const void* in, void* out, std::size_t count, ncclDataType_t type,
                      ncclComm_t handle, CUstream stream) {
    return collective(handle, stream, in, bytes_of(count, type), [out](const Inputs& inputs) {
      auto* next = static_cast<std::byte*>(out);
      for (const auto& [number, input] : inputs) next = std::ranges::copy(input, next).out;
    });
  };
  api.reduce_scatter = [](const void* in, void* out, std::size_t count, ncclDataType_t type,
                          ncclRedOp_t, ncclComm_t handle, CUstream stream) {
    const std::size_t bytes = bytes_of(count, type);
    return collective(handle, stream, in, bytes * state(handle).size, [=](const Inputs& inputs) {
      add_up(inputs, bytes * state(handle).number, bytes, out);
    });
  };
  api.all_reduce = [](const void* in, void* out, std::size_t count, ncclDataType_t type,
                      ncclRedOp_t, ncclComm_t handle, CUstream stream) {
    const std::size_t bytes = bytes_of(count, type);
    return collective(handle, stream, in, bytes,
                      [=](const Inputs& inputs) { add_up(inputs, 0, bytes, out); });
  };
  api.broadcast = [](const void* in, void* out, std::size_t count, ncclDataType_t type, int root,
                     ncclComm_t handle, CUstream stream) {
    return collective(handle, stream, in, bytes_of(count, type), [=](const Inputs& inputs) {
      std::ranges::copy(inputs.at(root), static_cast<std::byte*>(out));
    });
  };
  api.start_group = [] { return expect_settled(), ncclSuccess; };
  api.send = [](const void* in, std::size_t bytes, ncclDataType_t, int, ncclComm_t handle,
                CUstream stream) {
    return transfer(handle, stream, state(handle).number, [=](Inputs& inputs) {
      inputs.try_emplace(0, read(in, bytes));
      return inputs.size() == 2;
    });
  };
  api.receive = [](void* out, std::size_t, ncclDataType_t, int peer, ncclComm_t handle,
                   CUstream stream) {
    return transfer(handle, stream, peer, [=](Inputs& inputs) {
      if (inputs.empty()) return false;
      std::ranges::copy(inputs[0], static_cast<std::byte*>(out));
      return inputs.try_emplace(1).second;
    });
  };
  api.end_group = [] {
    fake->group_stream->work.emplace_back([group = std::exchange(fake->group, {})]() mutable {
      std::erase_if(group, [](const FakeCuda::Work& work) { return work(); });
      return group.empty();
    });
    return ncclInProgress;
  };
}

}  // namespace

FakeCuda::FakeCuda() { fake = this; }
FakeCuda::~FakeCuda() { fake = nullptr; }

CudaApi FakeCuda::api() {
  CudaApi api{};
  fill_driver(api);
  fill_communicators(api);
  fill_calls(api);
  return api;
}

}  // namespace stretto::detail
