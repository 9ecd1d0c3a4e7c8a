#include "stretto/launch/rendezvous/credentials.hpp"

#include <cstdlib>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace stretto::detail::inline launch {
namespace {

constexpr std::string_view heading = "stretto ticket 1\n";
// Credentials are padded to this size, so that their reader needs no end of file.
constexpr std::size_t credentials_bytes = 256;

}  // namespace

Descriptor store_credentials(const Credentials& credentials) {
  std::string bytes = std::string(heading) + wire::encode(credentials).bytes;
  invariant(bytes.size() <= credentials_bytes, "credentials fit their size");
  bytes.resize(credentials_bytes);
  Descriptor file(memfd_create("stretto-ticket", MFD_CLOEXEC), "make a ticket");
  if (fchmod(file.number(), S_IRUSR) != 0 || !write_all(file.number(), bytes) ||
      lseek(file.number(), 0, SEEK_SET) != 0) {
    throw Error("cannot write a ticket: " + last_system_error());
  }
  return file;
}

Credentials read_credentials(int descriptor) {
  Packet packet{.bytes = read_up_to(descriptor, credentials_bytes)};
  if (packet.bytes.size() < credentials_bytes || !packet.bytes.starts_with(heading)) {
    throw UsageError("got no ticket from this version of `stretto run`; start the job with that");
  }
  packet.bytes.erase(0, heading.size());
  return wire::Reader(packet).read<Credentials>();
}

std::optional<Credentials> inherited_credentials() {
  const char* path = std::getenv(credentials_variable);
  if (path == nullptr) return std::nullopt;
  const std::string purpose =
      fmt::format("join the job through {}={:?}", credentials_variable, path);
  return read_credentials(Descriptor(open(path, O_RDONLY | O_CLOEXEC), purpose).number());
}

}  // namespace stretto::detail::inline launch
