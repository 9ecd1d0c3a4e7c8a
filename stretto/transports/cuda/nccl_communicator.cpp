#include "stretto/transports/cuda/nccl_communicator.hpp"

#include <algorithm>
#include <thread>
#include <utility>

namespace stretto::detail::inline transports {

Future<> Backoff::next() {
  const Duration longer = std::min<Duration>(2 * length_, std::chrono::milliseconds(1));
  return Scope::current()->sleep(std::exchange(length_, longer));
}

NcclCommunicator::~NcclCommunicator() {
  if (!handle_) return;
  // ncclCommDestroy would wait for the other members.
  const CudaContext::Use use(*context_);
  context_->api().abort_communicator(handle_);
}

Future<> NcclCommunicator::open(Rank rank, Backend& host) {
  const CudaApi& api = context_->api();
  ncclUniqueId id{};
  if (rank == members_.front()) {
    const CudaContext::Use use(*context_);
    api.check(api.make_id(&id), "make an id");
  }
  id = co_await from_first_member(host, members_, tag_, id);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  {
    const CudaContext::Use use(*context_);
    api.check(api.create_communicator(&handle_, static_cast<int>(members_.size()), id,
                                      number_of(rank), &config),
              "create a communicator");
  }
  co_await await_launch();
}

bool NcclCommunicator::poll() const {
  const CudaApi& api = context_->api();
  const CudaContext::Use use(*context_);
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = api.poll_communicator(handle_, &state);
  if (asked != ncclSuccess) state = asked;
  if (state == ncclSuccess) return true;
  api.check(state, "communicate among " + describe_ranks(members_));
  return false;
}

bool NcclCommunicator::spin() const {
  // About 200 us. It is a count and no time, so that a simulation takes the same course each time.
  constexpr int most_polls = 256;
  for (int polls = 0; polls < most_polls; ++polls) {
    if (poll()) return true;
    std::this_thread::yield();  // NCCL launches from a thread of its own.
  }
  return false;
}

Future<> NcclCommunicator::await_launch() const {
  for (Backoff backoff; !poll();) co_await backoff.next();
}

}  // namespace stretto::detail::inline transports
