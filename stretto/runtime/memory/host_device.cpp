// The CPU as a Device.
#include <cstring>

#include "stretto/runtime/device.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline runtime {
namespace {

class HostDevice final : public Device {
 public:
  MemoryKind memory() const override { return MemoryKind::host; }
  int index() const override { return 0; }
  Buffer allocate(std::size_t bytes) override { return Buffer::allocate(bytes); }
  Buffer pin(Buffer memory) override { return memory; }
  Stream create_stream() override { return {}; }
  std::shared_ptr<Event> record(Stream /*stream*/) override { return nullptr; }
  void wait(Stream /*stream*/, const std::shared_ptr<Event>& /*event*/) override {}
  bool has_happened(const std::shared_ptr<Event>& /*event*/) override { return true; }

  Buffer copy(const Buffer& from, Buffer to, Stream /*stream*/) override {
    invariant(from.bytes == to.bytes, "a copy's buffers are of one size");
    if (from.bytes > 0) std::memmove(to.data, from.data, from.bytes);
    return to;
  }
};

}  // namespace

std::unique_ptr<Device> make_host_device() { return std::make_unique<HostDevice>(); }

}  // namespace stretto::detail::inline runtime
