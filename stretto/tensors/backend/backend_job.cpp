#include "stretto/tensors/backend/backend_job.hpp"

#include <algorithm>

#include <unistd.h>

#include "stretto/launch/rendezvous/store_rendezvous.hpp"

namespace stretto::detail::inline tensors {
namespace {

class TorchStore final : public KeyValueStore {
 public:
  explicit TorchStore(c10d::Store& store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override { store_.set(key, value); }
  std::optional<std::string> find(const std::string& key) override {
    if (!store_.check({key})) return std::nullopt;
    return store_.get_to_str(key);
  }

 private:
  c10d::Store& store_;
};

/// The coordinator names the flags of `stretto run`.
std::string with_backend_settings(std::string text) {
  for (const auto& [flag, setting] : {std::pair<std::string_view, std::string_view>{
                                          "--heartbeat-timeout", heartbeat_timeout_variable},
                                      {"--stall-timeout", "the timeout of the process group"}}) {
    if (const std::size_t place = text.find(flag); place != text.npos) {
      text.replace(place, flag.size(), setting);
    }
  }
  return text;
}

}  // namespace

BackendJob::BackendJob(c10d::Store& store, Rank rank, int size, Duration timeout)
    : rank_(rank), process_(getpid()) {
  try {
    TorchStore keys(store);
    rank_context_ = std::make_shared<RankContext>(backend_rank(rank, size, timeout), keys);
  } catch (const Error& error) {
    throw_backend_error(with_backend_settings(error.what()));
  }
}

BackendJob::~BackendJob() {
  // A forked child has none of the threads that the context's destructor would wait for.
  if (is_forked())
    static_cast<void>(new (std::nothrow) auto(std::pair(rank_context_, clear_store_)));
  leave();
}

bool BackendJob::is_forked() const { return process_ != getpid(); }

std::shared_ptr<RankContext> BackendJob::rank_context() const {
  if (is_forked()) return nullptr;
  const std::scoped_lock lock(mutex_);
  return rank_context_;
}

std::shared_ptr<CallOrder> BackendJob::make_order() {
  auto order = std::make_shared<CallOrder>();
  const std::scoped_lock lock(mutex_);
  std::erase_if(orders_, [](const auto& old) { return old.expired(); });
  orders_.push_back(order);
  return order;
}

void BackendJob::clear_on_leaving(c10::intrusive_ptr<c10d::Store> store, std::string prefix) {
  clear_store_ = [store = std::move(store), prefix = std::move(prefix)] {
    for (const std::string& key : store->listKeys()) {
      // A quick rank may be at Stretto's next rendezvous already, which ignores old keys.
      if (key.starts_with(prefix) && key.find("/stretto/") == key.npos) store->deleteKey(key);
    }
  };
}

std::string BackendJob::explain(const std::exception_ptr& error) {
  const std::shared_ptr<RankContext> context = rank_context();
  if (!context || is_a<UsageError>(error)) return message_of(error);
  std::unique_lock lock(mutex_);
  if (!first_cause_) {
    lock.unlock();
    const std::string found = with_backend_settings(context->runtime().fail_and_explain(error));
    lock.lock();
    if (!first_cause_) first_cause_ = found;
  }
  return *first_cause_;
}

void BackendJob::leave(const std::optional<std::string>& failure) {
  const std::shared_ptr<RankContext> context = rank_context();
  if (!context) return;
  // The other ranks wait a moment for this one to leave, so the store is clear before they go on.
  if (const auto clear = std::exchange(clear_store_, {})) clear();
  try {
    if (failure) throw Error(*failure);
    context->leave();
  } catch (const Error&) {
    context->fail(std::current_exception());
  }
  context->runtime().system().ended().wait_for(std::chrono::seconds(1));
  callback_threads_.close();
  std::unique_lock lock(mutex_);
  rank_context_.reset();
  const std::vector<std::weak_ptr<CallOrder>> orders = std::exchange(orders_, {});
  lock.unlock();
  for (const auto& each : orders) {
    if (const auto order = each.lock()) order->finish_all();
  }
}

void throw_backend_error(const std::string& message) { C10_THROW_ERROR(DistBackendError, message); }

}  // namespace stretto::detail::inline tensors
