#include "stretto/transports/tcp/find_hub.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/runtime/scope.hpp"

namespace stretto::detail::inline transports {
namespace {

using namespace std::chrono_literals;

// The first head start is long enough to resend a lost packet, so that all hosts choose the same
// network.
constexpr Duration first_head_start = 1500ms;
constexpr Duration later_head_starts = 2s;
// Even with the head starts, the search must end before the launcher gives up, or the reasons would
// never be reported.
constexpr Duration answer_timeout = 6s;

class Search {
 public:
  Search(const Star& star, const std::vector<std::string>& addresses, Rank announced_node)
      : star_(star), addresses_(addresses), announced_node_(announced_node) {}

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
      const Timer start_next = scope_.after(head_start, [next] { next.fulfil(); });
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
      co_await probe_hub(*connection, star_.secret, announced_node_);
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
  Rank announced_node_;
  AsioLoop loop_;
  Promise<std::string> found_;
  std::vector<std::string> failures_;
  Scope scope_{loop_};
};

}  // namespace

std::string find_hub(const Star& star, const std::vector<std::string>& addresses,
                     Rank announced_node) {
  return Search(star, addresses, announced_node).run();
}

}  // namespace stretto::detail::inline transports
