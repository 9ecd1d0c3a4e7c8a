#include "stretto/launch/rendezvous/credentials.hpp"

#include <cerrno>
#include <cstdlib>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace stretto::detail {
namespace {

constexpr std::string_view heading = "stretto ticket 1\n";
// Every ticket is padded to this, so that its reader needs no end of file.
constexpr std::size_t ticket_bytes = 256;

}  // namespace

Descriptor store_ticket(const Ticket& ticket) {
  std::string bytes = std::string(heading) + wire::encode(ticket).bytes;
  invariant(bytes.size() <= ticket_bytes, "a ticket fits its size");
  bytes.resize(ticket_bytes);
  Descriptor file(memfd_create("stretto-ticket", MFD_CLOEXEC), "make a ticket");
  if (fchmod(file.number(), S_IRUSR) != 0 || !write_all(file.number(), bytes) ||
      lseek(file.number(), 0, SEEK_SET) != 0) {
    throw Error("cannot write a ticket: " + last_system_error());
  }
  return file;
}

Ticket read_ticket(int descriptor) {
  Packet packet{.bytes = std::string(ticket_bytes, '\0')};
  std::size_t filled = 0;
  while (filled < ticket_bytes) {
    const ssize_t got = read(descriptor, packet.bytes.data() + filled, ticket_bytes - filled);
    if (got == 0 || (got < 0 && errno != EINTR)) break;
    if (got > 0) filled += got;
  }
  if (filled < ticket_bytes || !packet.bytes.starts_with(heading)) {
    throw UsageError("got no ticket from this version of `stretto run`; start the job with that");
  }
  packet.bytes.erase(0, heading.size());
  return wire::Reader(packet).read<Ticket>();
}

std::optional<Ticket> inherited_ticket() {
  const char* path = std::getenv(ticket_variable);
  if (path == nullptr) return std::nullopt;
  const std::string purpose = fmt::format("join the job through {}={:?}", ticket_variable, path);
  return read_ticket(Descriptor(open(path, O_RDONLY | O_CLOEXEC), purpose).number());
}

}  // namespace stretto::detail
