#include "stretto/launch/rendezvous/agent_config.hpp"

#include <climits>

#include <unistd.h>

namespace stretto::detail {
namespace {

constexpr std::string_view heading = "stretto briefing 2\n";
// Every briefing is padded to this, so that its reader needs no end of file.
constexpr std::size_t briefing_bytes = PIPE_BUF;

}  // namespace

void write_briefing(int descriptor, const Briefing& briefing) {
  std::string bytes = std::string(heading) + wire::encode(briefing).bytes;
  invariant(bytes.size() <= briefing_bytes, "a briefing fits its size");
  bytes.resize(briefing_bytes);
  if (!write_all(descriptor, bytes)) throw Error("cannot brief an agent: " + last_system_error());
}

Briefing read_briefing(int descriptor) {
  Packet packet{.bytes = read_up_to(descriptor, briefing_bytes)};
  if (packet.bytes.size() < briefing_bytes || !packet.bytes.starts_with(heading)) {
    throw UsageError(
        "got no ticket from this version of `stretto run` on standard input; --rsh and "
        "--command-prefix must pass that on");
  }
  packet.bytes.erase(0, heading.size());
  return wire::Reader(packet).read<Briefing>();
}

}  // namespace stretto::detail
