#include "stretto/actors/printer.hpp"

#include <fmt/format.h>

#include "stretto/launch/console/console.hpp"

namespace stretto::detail::inline actors {
using namespace control;
namespace {

// Removes the whole lines from `text`, and returns them tagged.
std::string take_lines(Rank rank, std::string& text, bool closed) {
  std::string lines;
  std::string_view rest = text;
  while (!rest.empty()) {
    const std::size_t end = rest.find('\n');
    if (end == std::string_view::npos && !closed && rest.size() <= Printer::max_line_bytes) break;
    const std::string_view line = rest.substr(0, std::min(end, Printer::max_line_bytes));
    lines += fmt::format("[rank {}] {}\n", rank, line);
    rest.remove_prefix(line.size() == end ? end + 1 : line.size());
  }
  text.erase(0, text.size() - rest.size());
  return lines;
}

}  // namespace

Future<> Printer::handle(Output output) {
  const bool closed = output.bytes.empty();
  if (pass_rank_zero_ && output.rank == 0) {
    if (closed) return {};
    console_.log(output.rank, lasting_text(output.bytes));
    if (open_line_ && *open_line_ != output.channel) console_.print(*open_line_, "\n");
    open_line_ = output.bytes.ends_with('\n') ? std::nullopt : std::optional(output.channel);
    return console_.print(output.channel, std::move(output.bytes));
  }
  if (!closed) console_.log(output.rank, output.bytes);
  std::string& text = unfinished_[{output.rank, output.channel}];
  text += output.bytes;
  return print_lines(output.channel, take_lines(output.rank, text, closed));
}

Future<> Printer::handle(Report report) {
  for (auto& [source, text] : unfinished_) {
    print_lines(source.second, take_lines(source.first, text, true));
  }
  return print_lines(Channel::err, report.text.empty() ? "" : "stretto: " + report.text + "\n");
}

void Printer::handle(const Notice& notice) {
  if (notice.event) console_.record(*notice.event);
  print_lines(Channel::err, "stretto: " + notice.text + "\n");
}

Future<> Printer::print_lines(Channel channel, std::string lines) {
  if (!lines.empty() && open_line_) console_.print(*std::exchange(open_line_, std::nullopt), "\n");
  return console_.print(channel, std::move(lines));
}

}  // namespace stretto::detail::inline actors
