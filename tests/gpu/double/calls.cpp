// NCCL's collectives and transfers.
#include <bit>
#include <cstring>

#include <fmt/format.h>

#include "stretto/transports/host/kernels.hpp"
#include "tests/gpu/double/communicators.hpp"

namespace stretto::gpu_double {
namespace {

using detail::DType;
using Bytes = std::span<const std::byte>;
using Parts = std::vector<Launch::Part>;

DType dtype_of(ncclDataType_t type) {
  static const std::map<ncclDataType_t, DType> types{
      {ncclInt8, DType::int8},       {ncclUint8, DType::uint8},      {ncclInt32, DType::int32},
      {ncclInt64, DType::int64},     {ncclFloat16, DType::float16},  {ncclFloat32, DType::float32},
      {ncclFloat64, DType::float64}, {ncclBfloat16, DType::bfloat16}};
  return types.at(type);
}

Reduction reduction_of(ncclRedOp_t how) {
  static const std::map<ncclRedOp_t, Reduction> reductions{{ncclSum, Reduction::sum},
                                                           {ncclProd, Reduction::product},
                                                           {ncclMax, Reduction::max},
                                                           {ncclMin, Reduction::min}};
  return reductions.at(how);
}

std::byte* touch(const Machine::Lock& machine, Launch& launch, const Access& access) {
  if (access.bytes == 0) return nullptr;
  if (!machine->memory.find(access.address, access.bytes)) reject("NCCL got host memory");
  launch.accesses.push_back(access);
  return machine->bytes_at(access.address, access.bytes);
}

struct Collective {
  const char* name;
  const void* input;
  void* output;
  std::size_t count;
  ncclDataType_t type;
  /// Whether the input, or the output, has `count` elements for each member.
  bool scatters = false;
  bool gathers = false;
  std::optional<ncclRedOp_t> how;
  std::optional<int> root;
};

void expect_apart_or_in_place(const Access& input, const Access& output, std::ptrdiff_t in_place) {
  const auto from = std::bit_cast<std::intptr_t>(input.address);
  const auto to = std::bit_cast<std::intptr_t>(output.address);
  if (to - from == in_place || std::cmp_greater_equal(to - from, input.bytes) ||
      std::cmp_greater_equal(from - to, output.bytes))
    return;
  reject("a collective's buffers overlap, and are not in place");
}

void write_result(const Collective& call, const std::vector<Bytes>& shares, std::byte* output) {
  std::vector<std::byte> result;
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    if (call.how && rank > 0) {
      detail::kernel_for(dtype_of(call.type), reduction_of(*call.how))(
          result.data(), shares[rank].data(), result.data(), result.size());
    } else if (call.how || call.root.value_or(rank) == rank) {
      result.insert(result.end(), shares[rank].begin(), shares[rank].end());
    }
  }
  std::ranges::copy(result, output);
}

// NCCL's own choice is finer, but it too goes by the size and the type.
const char* algorithm_for(const Collective& call) {
  const bool is_small = call.count * size_of(dtype_of(call.type)) < 1024;
  if (!call.how || call.type == ncclUint8) return "ring";
  return is_small ? "tree" : "switch";
}

ncclResult_t collect(const Collective& call, ncclComm_t handle, cudaStream_t stream) {
  return add_call(
      handle, stream, algorithm_for(call),
      [&](auto& machine, const Communicator& self, Launch& launch) {
        const std::size_t bytes = call.count * size_of(dtype_of(call.type));
        const Access input{call.input, call.scatters ? bytes * self.size : bytes, false};
        const Access output{call.output, call.gathers ? bytes * self.size : bytes, true};
        const auto own = static_cast<std::ptrdiff_t>(bytes * self.rank);
        expect_apart_or_in_place(input, output,
                                 (call.scatters ? own : 0) - (call.gathers ? own : 0));
        const std::byte* const source = touch(machine, launch, input);
        const bool gets_nothing = call.how && call.root.value_or(self.rank) != self.rank;
        std::byte* const target = gets_nothing ? nullptr : touch(machine, launch, output);
        const auto share_for = [&](int rank) {
          return Bytes(source + (call.scatters ? rank * bytes : 0), bytes);
        };

        launch.name = call.name;
        const std::string text =
            fmt::format("{} of {} of type {} (reduction {}, root {})", call.name, call.count,
                        static_cast<int>(call.type), call.how ? static_cast<int>(*call.how) : -1,
                        call.root.value_or(-1));
        const std::size_t first = launch.parts.size();
        for (int rank = 0; rank < self.size; ++rank) {
          if (rank == self.rank) continue;
          launch.parts.push_back(
              {self.members[rank], {self.id, Note::Role::collective, text}, share_for(rank)});
        }
        launch.endings.emplace_back(
            [=, &self, own_share = share_for(self.rank)](const Parts& parts) {
              std::vector<Bytes> shares;
              for (std::size_t rank = 0, next = first; std::cmp_less(rank, self.size); ++rank) {
                const bool is_own = std::cmp_equal(rank, self.rank);
                shares.push_back(is_own ? own_share
                                        : std::as_bytes(std::span(*parts[next++].incoming)));
              }
              if (!gets_nothing) write_result(call, shares, target);
            });
      });
}

ncclResult_t transfer(Note::Role role, const void* data, std::size_t count, ncclDataType_t type,
                      int peer, ncclComm_t handle, cudaStream_t stream) {
  return add_call(
      handle, stream, "pair", [&](auto& machine, const Communicator& self, Launch& launch) {
        const bool sends = role == Note::Role::send;
        const std::size_t bytes = count * size_of(dtype_of(type));
        std::byte* const memory = touch(machine, launch, {data, bytes, !sends});
        launch.name = "a transfer";
        const std::string text =
            fmt::format("a transfer of {} of type {}", count, static_cast<int>(type));
        launch.endings.emplace_back([memory, part = launch.parts.size()](const Parts& parts) {
          std::ranges::copy(std::as_bytes(std::span(*parts[part].incoming)), memory);
        });
        launch.parts.push_back(
            {self.members.at(peer), {self.id, role, text}, {memory, sends ? bytes : 0}});
      });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclAllGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return collect({"ncclAllGather", input, output, count, type, false, true}, handle, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t how, ncclComm_t handle,
                               cudaStream_t stream) {
  return collect({"ncclReduceScatter", input, output, count, type, true, false, how}, handle,
                 stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t how, ncclComm_t handle, cudaStream_t stream) {
  return collect({"ncclAllReduce", input, output, count, type, false, false, how}, handle, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  return collect({"ncclBroadcast", input, output, count, type, false, false, {}, root}, handle,
                 stream);
}

ncclResult_t ncclReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t how, int root, ncclComm_t handle, cudaStream_t stream) {
  return collect({"ncclReduce", input, output, count, type, false, false, how, root}, handle,
                 stream);
}

ncclResult_t ncclSend(const void* input, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return transfer(Note::Role::send, input, count, type, peer, handle, stream);
}

ncclResult_t ncclRecv(void* output, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return transfer(Note::Role::receive, output, count, type, peer, handle, stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace stretto::gpu_double
