#include "stretto/transports/ucx/worker.hpp"

#include <algorithm>
#include <charconv>
#include <csignal>
#include <fstream>
#include <set>
#include <thread>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <sys/shm.h>
#include <sys/stat.h>

namespace stretto::detail::inline transports {
namespace {

using namespace std::chrono_literals;

constexpr int refusals_before_pausing = 4;
constexpr int progress_calls_at_exit = 10000;

/// UCX's helper thread inherits its maker's mask, and must take none of the program's signals.
ucs_status_t create_worker(ucp_context_h context, ucp_worker_h* worker) {
  ucp_worker_params_t parameters{};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  parameters.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const ucs_status_t status = ucp_worker_create(context, &parameters, worker);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return status;
}

/// The private System V segments that this process has mapped.
std::set<int> mapped_segments() {
  std::set<int> segments;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::size_t name = line.find(" /SYSV00000000");
    if (name == line.npos) continue;
    // The id is the word before the name.
    const std::size_t start = line.rfind(' ', line.find_last_not_of(' ', name)) + 1;
    int id = 0;
    if (std::from_chars(&line[start], &line[name], id).ec == std::errc()) segments.insert(id);
  }
  return segments;
}

/// UCX opens its queues to the user's whole group, which on a cluster may be everyone.
void close_new_segments_to_group(const std::set<int>& earlier) {
  for (const int id : mapped_segments()) {
    shmid_ds segment{};
    if (earlier.contains(id) || shmctl(id, IPC_STAT, &segment) != 0) continue;
    segment.shm_perm.mode = S_IRUSR | S_IWUSR;
    shmctl(id, IPC_SET, &segment);
  }
}

}  // namespace

struct UcxWorker::Descriptor {
  Descriptor(boost::asio::io_context& context, int number) : stream(context, number) {}
  /// The descriptor is UCX's to close.
  ~Descriptor() { stream.release(); }

  boost::asio::posix::stream_descriptor stream;
};

UcxWorker::UcxWorker(AsioLoop& loop, const UcxOptions& options)
    : loop_(loop), context_(open_ucx_context(options)) {
  const std::set<int> earlier = mapped_segments();
  ucp_worker_h worker = nullptr;
  check_ucx(create_worker(context_.get(), &worker),
            "create a worker (see `ipcs -l` for the limits on shared memory)");
  worker_.reset(worker);
  close_new_segments_to_group(earlier);
  int number = -1;
  check_ucx(ucp_worker_get_efd(worker, &number), "give a descriptor to sleep on");
  descriptor_ = std::make_unique<Descriptor>(loop.context(), number);
  loop.set_poller(this);
}

UcxWorker::~UcxWorker() {
  loop_.set_poller(nullptr);
  const auto is_open = [](const Request& request) { return !request.finished; };
  for (const Request& request : requests_) {
    if (is_open(request) && request.from >= 0) ucp_request_cancel(handle(), request.handle);
  }
  for (int call = 0; call < progress_calls_at_exit && std::ranges::any_of(requests_, is_open);
       ++call) {
    ucp_worker_progress(handle());
  }
  for (const Request& request : requests_) {
    if (request.handle) ucp_request_free(request.handle);
  }
  descriptor_.reset();
  worker_.reset();
}

std::string UcxWorker::address() const {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  check_ucx(ucp_worker_query(handle(), &attributes), "give its address");
  std::string address(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(handle(), attributes.address);
  return address;
}

void UcxWorker::defer(std::function<void()> work) { deferred_.push_back(std::move(work)); }

template <class Start>
void UcxWorker::start(Request request, Start call) {
  const auto place = requests_.insert(requests_.end(), std::move(request));
  place->worker = this;
  place->place = place;
  ucp_request_param_t parameters{};
  parameters.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  parameters.memory_type = UCS_MEMORY_TYPE_HOST;
  parameters.user_data = &*place;
  parameters.cb.send = [](void*, ucs_status_t status, void* self) { finish(self, status); };
  void* const result = call(parameters);
  if (UCS_PTR_IS_PTR(result)) {
    place->handle = result;
  } else {
    finish(&*place, UCS_PTR_STATUS(result));
  }
}

void UcxWorker::finish(void* request, ucs_status_t status) {
  auto& self = *static_cast<Request*>(request);
  if (std::exchange(self.finished, true)) return;
  self.worker->defer([&self, status] {
    if (self.handle) ucp_request_free(self.handle);
    const Completion completion = std::move(self.completion);
    self.worker->requests_.erase(self.place);
    if (completion) completion(status);
  });
}

bool UcxWorker::send_message_now(ucp_ep_h to, unsigned id, std::span<const std::byte> header,
                                 std::string_view data) {
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
  return !ucp_am_send_nbx(to, id, header.data(), header.size(), data.data(), data.size(),
                          &parameters);
}

void UcxWorker::send_message(ucp_ep_h to, unsigned id, const Buffer& header, const Buffer& data,
                             Completion completion) {
  auto keeping_header = [header, completion = std::move(completion)](ucs_status_t status) {
    completion(status);
  };
  start({.completion = std::move(keeping_header), .buffer = data}, [&](auto& parameters) {
    return ucp_am_send_nbx(to, id, header.data, header.bytes, data.data, data.bytes, &parameters);
  });
}

void UcxWorker::fetch(void* descriptor, const Buffer& into, Completion completion) {
  start({.completion = std::move(completion), .buffer = into}, [&](auto& parameters) {
    parameters.cb.recv_am = [](void*, ucs_status_t status, std::size_t, void* self) {
      finish(self, status);
    };
    return ucp_am_recv_data_nbx(handle(), descriptor, into.data, into.bytes, &parameters);
  });
}

void UcxWorker::send(ucp_ep_h to, ucp_tag_t tag, const Buffer& buffer, Completion completion) {
  start({.completion = std::move(completion), .buffer = buffer}, [&](auto& parameters) {
    return ucp_tag_send_nbx(to, buffer.data, buffer.bytes, tag, &parameters);
  });
}

void UcxWorker::receive(Rank from, ucp_tag_t tag, const Buffer& buffer, Completion completion) {
  Request request{.completion = std::move(completion), .buffer = buffer, .from = from};
  start(std::move(request), [&](auto& parameters) {
    // Only the callback is told how much came.
    parameters.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    parameters.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t* info,
                            void* self) {
      const bool is_short =
          status == UCS_OK && info->length != static_cast<Request*>(self)->buffer.bytes;
      finish(self, is_short ? UCS_ERR_MESSAGE_TRUNCATED : status);
    };
    return ucp_tag_recv_nbx(handle(), buffer.data, buffer.bytes, tag, ~ucp_tag_t{0}, &parameters);
  });
}

void UcxWorker::flush(ucp_ep_h endpoint, Completion completion) {
  start({.completion = std::move(completion)},
        [&](auto& parameters) { return ucp_ep_flush_nbx(endpoint, &parameters); });
}

void UcxWorker::cancel_receives(Rank from) {
  for (const Request& request : requests_) {
    if (request.from == from && !request.finished) ucp_request_cancel(handle(), request.handle);
  }
}

void UcxWorker::close(ucp_ep_h endpoint) {
  start({}, [&](auto& parameters) {
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    parameters.flags = UCP_EP_CLOSE_FLAG_FORCE;
    return ucp_ep_close_nbx(endpoint, &parameters);
  });
}

void UcxWorker::discard_unexpected() {
  ucp_tag_recv_info_t info{};
  while (ucp_tag_message_h message = ucp_tag_probe_nb(handle(), 0, 0, 1, &info)) {
    start({}, [&](auto& parameters) {
      parameters.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t*, void* self) {
        finish(self, status);
      };
      return ucp_tag_msg_recv_nbx(handle(), nullptr, 0, message, &parameters);
    });
  }
}

bool UcxWorker::poll() {
  const bool has_moved = ucp_worker_progress(handle()) != 0;
  if (!has_moved && deferred_.empty()) return false;
  refusals_ = 0;
  running_.swap(deferred_);
  for (const auto& work : running_) work();
  running_.clear();
  return true;
}

bool UcxWorker::arm() {
  if (ucp_worker_arm(handle()) == UCS_OK) {
    refusals_ = 0;
    if (!std::exchange(is_watching_, true)) {
      descriptor_->stream.async_wait(boost::asio::posix::descriptor_base::wait_read,
                                     [this](const boost::system::error_code& error) {
                                       if (!error) is_watching_ = false;
                                     });
    }
    return deferred_.empty();
  }
  // UCX also refuses while a peer's queue is full, which lasts for as long as that peer is stopped.
  refusals_ = std::min(refusals_ + 1, refusals_before_pausing + 8);
  if (refusals_ < refusals_before_pausing) {
    if (refusals_ > 1) std::this_thread::yield();
    return false;
  }
  const Duration pause = 20us * (1 << (refusals_ - refusals_before_pausing));
  retry_ = loop_.call_at(loop_.now() + pause, [] {});
  return true;
}

}  // namespace stretto::detail::inline transports
