#include "stretto/transports/tcp/find_hub.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/runtime/scope.hpp"

namespace stretto::detail::inline transports {
namespace {

using namespace std::chrono_literals;

// The first covers a lost packet, so that hosts agree on the network.
constexpr Duration first_head_start = 1500ms;
constexpr Duration later_head_starts = 2s;
// With the head starts it ends before the launcher gives up, which would lose the causes.
constexpr Duration answer_timeout = 6s;

class Search {
 public:
  Search(const Star& star, const std::vector<std::string>& addresses, Rank ringing_for)
      : star_(star), addresses_(addresses), ringing_for_(ringing_for) {}

  std::string run() {
    found_.future().on_ready([this] { loop_.stop(); });
    scope_.post([this] { try_all(); });
    loop_.run();
    return found_.future().get();
  }

 private:
  Future<> try_all() {
    std::vector<Future<>> attempts;
    for (const std::string& address : addresses_) {
      const Duration head_start = attempts.empty()
                                      ? first_head_start
                                      : later_head_starts / static_cast<int>(addresses_.size());
      const Promise<> next;
      attempts.push_back(attempt(address));
      attempts.back().on_ready([next] { next.fulfil(); });
      const Timer impatience = scope_.after(head_start, [next] { next.fulfil(); });
      co_await next.future();
      if (found_.future().ready()) co_return;
    }
    co_await when_all(attempts);
    found_.fail(std::make_exception_ptr(Error(fmt::format(
        "cannot reach the launcher on port {}; open one in the firewall and give it as --port ({})",
        star_.hub.port, fmt::join(failures_, ", ")))));
  }

  Future<> attempt(std::string address) {
    try {
      const auto connection =
          std::make_shared<Connection>(loop_, Endpoint{address, star_.hub.port});
      const Timer deadline = scope_.after(answer_timeout, [&] { connection->close("no answer"); });
      co_await recognize(*connection, star_.secret, ringing_for_);
      found_.fulfil(address);
    } catch (const Error& error) {
      const std::string_view cause = error.what();
      const std::size_t last = cause.rfind(": ");
      failures_.push_back(
          fmt::format("{}: {}", address, last == cause.npos ? cause : cause.substr(last + 2)));
    }
  }

  const Star& star_;
  const std::vector<std::string>& addresses_;
  Rank ringing_for_;
  AsioLoop loop_;
  Promise<std::string> found_;
  std::vector<std::string> failures_;
  Scope scope_{loop_};
};

}  // namespace

std::string find_hub(const Star& star, const std::vector<std::string>& addresses,
                     Rank ringing_for) {
  return Search(star, addresses, ringing_for).run();
}

}  // namespace stretto::detail::inline transports
