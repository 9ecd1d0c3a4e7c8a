#include "tests/transports/gpu_cluster.hpp"

#include <cstdlib>
#include <filesystem>

#include "tests/gpu/double/control.hpp"

namespace stretto::detail {
namespace {

class Staged final : public Collectives {
 public:
  explicit Staged(const CollectivesParts& parts)
      : device_(parts.device), real_(make_collectives(parts)), scope_(parts.loop) {}

  Future<Buffer> all_gather(const Group& group, Buffer shard, Buffer whole, DType dtype,
                            CallOptions options) override {
    const Buffer all = up(whole);
    return down(real_->all_gather(group, up(shard, whole, all), all, dtype, options), whole);
  }
  Future<Buffer> reduce_scatter(const Group& group, Buffer whole, Buffer shard, DType dtype,
                                Reduction how, CallOptions options) override {
    const Buffer all = up(whole);
    return down(real_->reduce_scatter(group, all, up(shard, whole, all), dtype, how, options),
                shard);
  }
  Future<Buffer> all_reduce(const Group& group, Buffer buffer, DType dtype, Reduction how,
                            CallOptions options) override {
    return down(real_->all_reduce(group, up(buffer), dtype, how, options), buffer);
  }
  Future<Buffer> broadcast(const Group& group, Buffer buffer, DType dtype, Rank root,
                           CallOptions options) override {
    return down(real_->broadcast(group, up(buffer), dtype, root, options), buffer);
  }
  Future<Buffer> reduce(const Group& group, Buffer buffer, DType dtype, Reduction how, Rank root,
                        CallOptions options) override {
    return down(real_->reduce(group, up(buffer), dtype, how, root, options), buffer);
  }
  Future<Ready> gather(const Group& group, Buffer shard, std::vector<Buffer> parts, DType dtype,
                       Rank root, CallOptions options) override {
    const std::vector<Buffer> on_gpu = up(parts);
    return down(real_->gather(group, up(shard), on_gpu, dtype, root, options), on_gpu, parts);
  }
  Future<Ready> scatter(const Group& group, std::vector<Buffer> parts, Buffer shard, DType dtype,
                        Rank root, CallOptions options) override {
    const Buffer on_gpu = up(shard);
    return down(real_->scatter(group, up(parts), on_gpu, dtype, root, options), {on_gpu}, {shard});
  }
  Future<Ready> all_to_all(const Group& group, std::vector<Buffer> sends,
                           std::vector<Buffer> receives, CallOptions options) override {
    const std::vector<Buffer> on_gpu = up(receives);
    return down(real_->all_to_all(group, up(sends), on_gpu, options), on_gpu, receives);
  }
  Future<> send(const Group& group, TaggedMessage message) override {
    return real_->send(group, message);
  }
  Future<Rank> receive(const Group& group, TaggedMessage message) override {
    return real_->receive(group, message);
  }
  void retire(const Group& group) override { real_->retire(group); }
  void add_gpu(Device& gpu) override { real_->add_gpu(gpu); }
  Future<> barrier(const Group& group, CallOptions options) override {
    return real_->barrier(group, options);
  }
  Future<Exchanged> exchange(const Group& group, std::vector<Transfer> sends,
                             std::vector<Transfer> receives, CallOptions options) override {
    std::vector<Transfer> on_gpu = receives;
    for (Transfer& transfer : sends) transfer.buffer = up(transfer.buffer);
    for (Transfer& transfer : on_gpu) transfer.buffer = up(transfer.buffer);
    std::vector<Buffer> results =
        (co_await real_->exchange(group, sends, on_gpu, options)).received;
    for (std::size_t index = 0; index < receives.size(); ++index) {
      results[index] = co_await download(device_, down_, results[index], receives[index].buffer);
    }
    co_return Exchanged{results};
  }

  Future<> launched() const override { return real_->launched(); }
  CallLog& call_log() override { return real_->call_log(); }
  FlightRecorder& recorder() override { return real_->recorder(); }
  std::uint64_t sent_bytes() const override { return real_->sent_bytes(); }
  void leave_all_but(std::vector<std::vector<Rank>> groups) override {
    real_->leave_all_but(std::move(groups));
  }
  Future<> close() override {
    co_await last_;
    co_await real_->close();
  }

 private:
  Buffer up(const Buffer& host) { return upload(device_, up_, host); }
  std::vector<Buffer> up(std::vector<Buffer> all) {
    for (Buffer& buffer : all) buffer = up(buffer);
    return all;
  }
  Future<Ready> down(Future<Ready> launched, std::vector<Buffer> on_gpu, std::vector<Buffer> host) {
    const Ready ready = co_await launched;
    for (std::size_t index = 0; index < host.size(); ++index) {
      on_gpu[index].ready = ready;
      co_await download(device_, down_, on_gpu[index], host[index]);
    }
    co_return Ready();
  }
  /// In place on the GPU if it is on the host.
  Buffer up(const Buffer& shard, const Buffer& whole, const Buffer& whole_on_gpu) {
    if (shard.data < whole.data || shard.data >= whole.data + whole.bytes) return up(shard);
    return whole_on_gpu.slice(shard.data - whole.data, shard.bytes);
  }
  Future<Buffer> fetch(Future<Buffer> result, Buffer host) {
    co_return co_await download(device_, down_, co_await result, host);
  }
  Future<Buffer> down(const Future<Buffer>& result, const Buffer& host) {
    const Future<Buffer> fetched = scope_.run([&] { return fetch(result, host); });
    last_ = fetched.done();
    return fetched;
  }

  Device& device_;
  const Stream up_ = device_.create_stream();
  const Stream down_ = device_.create_stream();
  std::unique_ptr<Collectives> real_;
  Future<> last_;
  Scope scope_;
};

}  // namespace

void prepare_gpu_double() {
  static std::string folder = testing::TempDir() + "stretto-gpus-XXXXXX";
  if (std::getenv(stretto::gpu_double::folder_variable)) return;
  if (!mkdtemp(folder.data())) throw Error("cannot create " + folder);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet.
  setenv(stretto::gpu_double::folder_variable, folder.c_str(), 1);
  static_cast<void>(std::atexit([] { std::filesystem::remove_all(folder); }));
}

ClusterOptions with_gpus() {
  return {.make_device = [](Rank rank) {
    prepare_gpu_double();
    return open_cuda_device({.index = rank, .rank = rank});
  }};
}

ClusterOptions through_gpus() {
  ClusterOptions options = with_gpus();
  options.make_collectives = [](const CollectivesParts& parts) {
    return std::make_unique<Staged>(parts);
  };
  return options;
}

Buffer upload(Device& device, Stream stream, const Buffer& host) {
  return device.copy(host, device.allocate(host.bytes), stream);
}

Future<Buffer> download(Device& device, Stream stream, Buffer buffer, Buffer host) {
  const Buffer copied = device.copy(buffer, host, stream);
  while (!device.has_happened(copied.ready)) {
    co_await Scope::current()->sleep(std::chrono::microseconds(100));
  }
  co_return host;
}

}  // namespace stretto::detail
