// A UCX worker inside an Asio loop. It is polled while the loop runs, and armed when it sleeps.
// UCX's callbacks only take notes: everything else runs afterwards, outside any call into UCX.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/transports/ucx/context.hpp"

namespace stretto::detail::inline transports {

class UcxWorker final : public Poller {
 public:
  /// It owns whatever its request reads or writes.
  using Completion = std::function<void(ucs_status_t status)>;

  UcxWorker(AsioLoop& loop, const UcxOptions& options);
  /// Waits for no peer, and runs no completion.
  ~UcxWorker() override;
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;

  ucp_worker_h handle() const { return worker_.get(); }
  std::string address() const;

  /// Runs `work` after the progress that is under way, in order with completions.
  void defer(std::function<void()> work);

  /// Sends a short message if that can be done at once, and otherwise returns false.
  bool send_message_now(ucp_ep_h to, unsigned id, std::span<const std::byte> header,
                        std::string_view data);

  // Each of these calls its completion exactly once, and never before it returns.
  void send_message(ucp_ep_h to, unsigned id, const Buffer& header, const Buffer& data,
                    Completion completion);
  /// Fetches the data of a message that came by rendezvous.
  void fetch(void* descriptor, const Buffer& into, Completion completion);
  void send(ucp_ep_h to, ucp_tag_t tag, const Buffer& buffer, Completion completion);
  /// A message of another size gives UCS_ERR_MESSAGE_TRUNCATED.
  void receive(Rank from, ucp_tag_t tag, const Buffer& buffer, Completion completion);
  void flush(ucp_ep_h endpoint, Completion completion);

  /// Call it for a lost peer, since UCX keeps a receive posted even when its sender has died.
  void cancel_receives(Rank from);
  /// Closes the endpoint at once. Whatever is in flight on it fails.
  void close(ucp_ep_h endpoint);
  /// Drops the transfers that nobody has asked for, which UCX would otherwise warn of.
  void discard_unexpected();

 private:
  struct Descriptor;
  struct Request {
    UcxWorker* worker = nullptr;
    Completion completion;
    Buffer buffer;
    /// Set on a receive.
    Rank from = -1;
    void* handle = nullptr;
    bool finished = false;
    std::list<Request>::iterator place;
  };

  template <class Start>
  void start(Request request, Start call);
  static void finish(void* request, ucs_status_t status);
  bool poll() override;
  bool is_busy() const override { return !requests_.empty() || !deferred_.empty(); }
  bool arm() override;

  AsioLoop& loop_;
  // Buffers outlive the worker, which may use them to the last.
  std::list<Request> requests_;
  std::vector<std::function<void()>> deferred_;
  std::vector<std::function<void()>> running_;
  UcxContext context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, &ucp_worker_destroy};
  std::unique_ptr<Descriptor> descriptor_;
  /// Only the loop's own thread touches it.
  bool is_watching_ = false;
  /// Turns in a row in which nothing moved, and yet UCX would not sleep.
  int refusals_ = 0;
  Timer retry_;
};

}  // namespace stretto::detail::inline transports
