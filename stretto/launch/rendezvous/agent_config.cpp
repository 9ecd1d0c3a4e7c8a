#include "stretto/launch/rendezvous/agent_config.hpp"

#include <climits>

#include <unistd.h>

namespace stretto::detail::inline launch {
namespace {

constexpr std::string_view heading = "stretto agent config 3\n";
// Every agent config is padded to this size, so that its reader needs no end of file.
constexpr std::size_t agent_config_bytes = PIPE_BUF;

}  // namespace

void write_agent_config(int descriptor, const AgentConfig& agent_config) {
  std::string bytes = std::string(heading) + wire::encode(agent_config).bytes;
  invariant(bytes.size() <= agent_config_bytes, "an agent config fits its size");
  bytes.resize(agent_config_bytes);
  if (!write_all(descriptor, bytes)) throw Error("cannot brief an agent: " + last_system_error());
}

AgentConfig read_agent_config(int descriptor) {
  Packet packet{.bytes = read_up_to(descriptor, agent_config_bytes)};
  if (packet.bytes.size() < agent_config_bytes || !packet.bytes.starts_with(heading)) {
    throw UsageError(
        "got no ticket from this version of `stretto run` on standard input; --rsh and "
        "--command-prefix must pass that on");
  }
  packet.bytes.erase(0, heading.size());
  return wire::Reader(packet).read<AgentConfig>();
}

}  // namespace stretto::detail::inline launch
