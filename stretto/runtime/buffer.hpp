// Memory as the layers below LibTorch see it. Copying a Buffer never copies its bytes.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace stretto {

enum class MemoryKind { host, device };

namespace detail::inline runtime {

constexpr std::size_t page_bytes = 4096;

/// A point in a device's stream of work. Only the Device that recorded it can read it.
class Event {
 public:
  virtual ~Event() = default;
};

}  // namespace detail::inline runtime

struct Buffer {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  MemoryKind kind = MemoryKind::host;
  /// Keeps `data` alive.
  std::shared_ptr<void> owner;
  /// The bytes may be touched only after this event. Null means now.
  std::shared_ptr<detail::Event> ready;

  /// Uninitialised host memory, aligned to 64 bytes.
  static Buffer allocate(std::size_t bytes);
  static Buffer copy_of(std::span<const std::byte> source);

  Buffer slice(std::size_t offset, std::size_t length) const;

  template <class T>
  std::span<T> as() const {
    return {reinterpret_cast<T*>(data), bytes / sizeof(T)};
  }
};

}  // namespace stretto
