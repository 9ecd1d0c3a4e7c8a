// What moves the bytes of collective calls, for one kind of memory. It gets only calls that are
// well formed, each in its turn, from a coroutine whose scope outlives the work.
#pragma once

#include <cstdint>
#include <memory>

#include "stretto/transports/collectives/call.hpp"
#include "stretto/transports/open.hpp"

namespace stretto::detail::inline transports {

struct Launch {
  /// The results may be touched after this.
  std::shared_ptr<Event> ready;
  /// Settles when the transfers have ended.
  Future<> finished;
};

class Backend {
 public:
  virtual ~Backend() = default;

  /// Ready when the next call in order may start. `call` lives until the launch has finished.
  virtual Future<Launch> launch(const Call& call) = 0;
  virtual std::uint64_t sent_bytes() const = 0;
  /// All calls of the group and of its pairs have been launched.
  virtual void retire(const Group& /*group*/) {}
  /// Every launch has been cancelled, and no other will come.
  virtual void end() {}
};

/// It orders calls within each group and lane. Its launch is ready when the whole call has ended.
std::unique_ptr<Backend> make_host_backend(const CollectivesParts& parts);

/// It needs one order of calls across all groups and lanes. The device must be a CUDA one.
std::unique_ptr<Backend> make_nccl_backend(const CollectivesParts& parts);

}  // namespace stretto::detail::inline transports
