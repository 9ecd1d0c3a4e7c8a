// A GPU, through the driver's primary context, which LibTorch shares. Each call makes that context
// current only while it runs, so the caller's thread is left as it was.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "stretto/runtime/device.hpp"
#include "stretto/transports/cuda/api.hpp"

namespace stretto::detail::inline transports {

/// Held by memory, events and communicators, which may all outlive the device.
class CudaContext {
 public:
  /// Makes the context current while it lives. Never hold one across a co_await.
  class Use {
   public:
    explicit Use(const CudaContext& context);
    ~Use();
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    const CudaContext& context_;
    /// If the push failed, the driver call that follows reports why.
    bool is_pushed_;
  };

  CudaContext(const CudaApi& api, int index);
  ~CudaContext();
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;

  const CudaApi& api() const { return api_; }
  const std::string& name() const { return name_; }
  /// The major number of its compute capability.
  int generation() const { return generation_; }
  /// As in "0000:3b:00.0".
  const std::string& pci_address() const { return pci_address_; }

 private:
  CudaApi api_;
  CUdevice device_ = 0;
  std::string name_;
  int generation_ = 0;
  std::string pci_address_;
  CUcontext handle_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(const CudaApi& api, int index, bool nccl_orders_launches);
  ~CudaDevice() override;

  const std::shared_ptr<const CudaContext>& context() const { return context_; }
  /// The most that allocate() has held at once.
  std::uint64_t held_bytes() const { return *held_bytes_; }
  std::uint64_t peak_bytes() const { return peak_bytes_; }
  std::uint64_t free_bytes() const;
  /// Whether NCCL starts the kernels of different communicators in the order of their launches.
  bool nccl_orders_launches() const { return nccl_orders_launches_; }

  MemoryKind memory() const override { return MemoryKind::device; }
  int index() const override { return index_; }
  Buffer allocate(std::size_t bytes) override;
  Buffer pin(Buffer memory) override;
  Stream create_stream() override;
  std::shared_ptr<Event> record(Stream stream) override { return record(stream, nullptr); }
  void wait(Stream stream, const std::shared_ptr<Event>& event) override;
  bool has_happened(const std::shared_ptr<Event>& event) override;
  Buffer copy(const Buffer& from, Buffer to, Stream stream) override;

 private:
  std::shared_ptr<Event> record(Stream stream, std::shared_ptr<void> source);

  std::shared_ptr<const CudaContext> context_;
  const CudaApi& api_;
  int index_;
  bool nccl_orders_launches_;
  std::mutex mutex_;
  std::vector<CUstream> streams_;
  std::shared_ptr<std::atomic<std::uint64_t>> held_bytes_ =
      std::make_shared<std::atomic<std::uint64_t>>();
  std::atomic<std::uint64_t> peak_bytes_ = 0;
};

inline CUstream handle_of(Stream stream) { return static_cast<CUstream>(stream.handle); }

}  // namespace stretto::detail::inline transports
