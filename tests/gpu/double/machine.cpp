#include "tests/gpu/double/machine.hpp"

#include <bit>
#include <cstring>
#include <thread>

#include <fmt/format.h>

namespace stretto::gpu_double {

// It is never destroyed, because tensors and threads may outlive main().
Machine::Lock::Lock()
    : machine_([]() -> Machine& {
        static auto* const machine = new Machine;
        return *machine;
      }()),
      lock_(machine_.mutex_) {}

void Machine::Lock::wait_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) reject("a stream hangs");
    lock_.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock_.lock();
  }
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): a failure should come again.
Machine::Machine() {
  for (int gpu = 0; gpu < gpu_count; ++gpu) create_stream(gpu);
}

void Machine::enqueue(Stream& stream, const std::string& what, const std::vector<Access>& accesses,
                      Work work) {
  if (stream.is_awaiting_launch) reject(what + " overtook an NCCL call that is in progress");
  if (context_holders.at(stream.gpu) == 0) {
    reject(fmt::format("{} ran on GPU {}, which no rank here has opened", what, stream.gpu));
  }
  stream.clock.merge(awaited_);
  stream.clock.tick(stream.number);
  std::vector<std::shared_ptr<Block>> blocks;
  for (const Access& access : accesses) {
    const auto block = access.bytes > 0 ? memory.find(access.address, access.bytes) : nullptr;
    if (!block) continue;
    if (block->gpu.value_or(stream.gpu) != stream.gpu) reject(what + " got another GPU's memory");
    block->use(access, stream.number, stream.clock, what);
    blocks.push_back(block);
  }
  stream.queue.emplace_back([blocks, work = std::move(work)] { return !work || work(); });
}

void Machine::copy(Stream& stream, void* to, const void* from, std::size_t bytes) {
  std::byte* const target = bytes_at(to, bytes);
  Buffer source{bytes_at(from, bytes), bytes};
  if (!memory.find(from, bytes)) source = Buffer::copy_of({source.data, bytes});
  if (!memory.find(from, bytes) || !memory.find(to, bytes)) {
    host_waits.emplace_back("a copy of memory that is not pinned");
  }
  enqueue(stream, "a copy", {{from, bytes, false}, {to, bytes, true}},
          [=] { return std::memmove(target, source.data, bytes), true; });
}

Point Machine::record(Stream& stream) {
  enqueue(stream, "an event", {}, {});
  return {&stream, stream.clock};
}

std::vector<Point> Machine::ends_of(int gpu) {
  std::vector<Point> ends;
  for (Stream& stream : streams_) {
    if (stream.gpu == gpu) ends.push_back({&stream, stream.clock});
  }
  return ends;
}

void Machine::wait(Stream& stream, const Point& point) {
  stream.clock.merge(point.clock);
  enqueue(stream, "a wait", {}, [point] { return advance(point); });
}

bool Machine::advance(const Point& point) {
  Stream* const stream = point.stream;
  while (stream && stream->finished < point.clock.of(stream->number)) {
    if (!stream->queue.front()()) return false;
    stream->queue.pop_front();
    ++stream->finished;
  }
  return true;
}

bool Machine::query(const Point& point) {
  if (!point.stream) return true;
  const bool had_run = point.stream->finished >= point.clock.of(point.stream->number);
  if (!had_run && (tosses_heads() || !advance(point))) return false;
  seen_.merge(point.clock);
  if (!point.stream->carries_nccl) awaited_.merge(point.clock);
  return true;
}

void Machine::synchronised(const Point& point, const std::string& what) {
  seen_.merge(point.clock);
  awaited_.merge(point.clock);
  host_waits.push_back(what);
}

// Earlier work on the stream may still use the memory that it gets, so that counts as a write.
void* Machine::allocate_cached(std::size_t bytes, Stream* stream) {
  if (bytes == 0) return nullptr;
  const auto block = memory.allocate(bytes, stream ? std::optional(stream->gpu) : std::nullopt);
  auto* const address = std::bit_cast<void*>(block->address);
  if (!stream) return address;
  block->home = stream->number;
  enqueue(*stream, "the work that made a tensor", {{address, bytes, true}}, {});
  return address;
}

void Machine::free_cached(void* address) {
  const auto block = memory.release(address);
  Clock reuse = seen_;
  if (block->home) reuse.merge(stream(*block->home).clock);
  block->expect_idle(reuse);
}

std::byte* Machine::bytes_at(const void* address, std::size_t bytes) const {
  const auto block = bytes > 0 ? memory.find(address, bytes) : nullptr;
  return block ? block->bytes_at(address) : static_cast<std::byte*>(const_cast<void*>(address));
}

}  // namespace stretto::gpu_double
