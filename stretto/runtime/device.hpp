// The one device that a rank computes on: its memory, streams and events.
// Any thread may call it. On the host, work is done when its call returns and events are null.
#pragma once

#include <memory>

#include "stretto/runtime/buffer.hpp"

namespace stretto {

/// What a rank computes on. `automatic` takes a GPU if there is one that this build can use, and
/// else the CPU.
enum class DeviceChoice { automatic, cpu, cuda };

}  // namespace stretto

namespace stretto::detail::inline runtime {

/// The driver's own handle of a queue of work, so that LibTorch's streams can be named too.
struct Stream {
  void* handle = nullptr;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual MemoryKind memory() const = 0;
  /// Its number among the devices that this process can see.
  virtual int index() const = 0;

  /// Uninitialised. Freeing it waits for the device, so allocate once and reuse.
  virtual Buffer allocate(std::size_t bytes) = 0;
  /// The same host memory, locked for as long as the result is held, so that copies to and from it
  /// run beside the host. Its pages are its own. Throws Error. Unlocking waits for the device.
  virtual Buffer pin(Buffer memory) = 0;
  /// Lives as long as the device. Its work goes ahead of that of LibTorch's streams.
  virtual Stream create_stream() = 0;

  /// Happens once all that is now queued on `stream` has run.
  virtual std::shared_ptr<Event> record(Stream stream) = 0;
  /// Holds later work on `stream` until `event`, without blocking the host. Null has happened.
  virtual void wait(Stream stream, const std::shared_ptr<Event>& event) = 0;
  virtual bool has_happened(const std::shared_ptr<Event>& event) = 0;

  /// Queues a copy after both buffers' events, and returns `to` with the copy's event.
  virtual Buffer copy(const Buffer& from, Buffer to, Stream stream) = 0;
};

std::unique_ptr<Device> make_host_device();

}  // namespace stretto::detail::inline runtime
