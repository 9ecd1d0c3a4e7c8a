// Shows the ranks' output as whole lines, each tagged with its rank. It answers a piece of output
// only once that is written, so a slow reader holds the ranks back and nothing piles up.
#pragma once

#include <map>
#include <string>

#include "stretto/actors/protocol.hpp"
#include "stretto/launch/console/events.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

class Printer : public Actor {
 public:
  /// A longer line is broken.
  static constexpr std::size_t max_line_bytes = std::size_t{1} << 20;

  /// The launcher's last line, sent once no rank is left. It may be empty. The reply comes once all
  /// earlier output is written.
  struct Report {
    std::string text;
    using Reply = void;
  };
  /// A line of the launcher's own, while the job runs.
  struct Notice {
    std::string text;
    std::optional<JobEvent> event;
  };
  using Accepts = Messages<control::Output, Report, Notice>;

  /// With `pass_rank_zero`, what rank 0 writes is shown as it is, and at once.
  Printer(Console& console, bool pass_rank_zero)
      : console_(console), pass_rank_zero_(pass_rank_zero) {}

  Future<> handle(control::Output output);
  Future<> handle(Report report);
  void handle(const Notice& notice);

 private:
  Future<> print_lines(Channel channel, std::string lines);

  Console& console_;
  bool pass_rank_zero_;
  std::map<std::pair<Rank, Channel>, std::string> unfinished_;
  /// The channel on which rank 0 has left a line unfinished, as a progress bar does.
  std::optional<Channel> open_line_;
};

}  // namespace stretto::detail::inline actors
