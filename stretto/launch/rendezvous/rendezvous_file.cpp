#include "stretto/launch/rendezvous/rendezvous_file.hpp"

#include <cstdio>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/runtime/wire.hpp"

namespace stretto::detail::inline launch {
namespace {

constexpr std::string_view heading = "stretto notice 1\n";
constexpr std::size_t max_file_bytes = std::size_t{64} << 10;

bool is_private(const struct stat& status) {
  return S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

}  // namespace

RendezvousFile::RendezvousFile(std::filesystem::path path, const RendezvousInfo& info)
    : path_(std::move(path)) {
  std::string draft = path_.string() + ".XXXXXX";
  const std::string purpose = fmt::format("write {:?} for the other ranks", path_.string());
  const Descriptor file(mkostemp(draft.data(), O_CLOEXEC), purpose);
  if (struct stat status{}; fstat(file.number(), &status) != 0 || !is_private(status)) {
    unlink(draft.c_str());
    throw Error(fmt::format("cannot {}: its file system keeps no file private", purpose));
  }
  if (!write_all(file.number(), std::string(heading) + wire::encode(info).bytes) ||
      fsync(file.number()) != 0 || std::rename(draft.c_str(), path_.c_str()) != 0) {
    const std::string why = last_system_error();
    unlink(draft.c_str());
    throw Error(fmt::format("cannot {}: {}", purpose, why));
  }
}

RendezvousFile::~RendezvousFile() { unlink(path_.c_str()); }

RendezvousInfo read_rendezvous_file(const std::filesystem::path& path) {
  // Opening the folder makes NFS look again. Otherwise it remembers for a minute that the file was
  // missing.
  const Descriptor folder(open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const Descriptor file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC),
                        fmt::format("read {:?}", path.string()));
  struct stat status{};
  if (fstat(file.number(), &status) != 0 || !is_private(status)) {
    throw Error(fmt::format("{:?} is not a private file of this user's", path.string()));
  }
  const std::string bytes = read_up_to(file.number(), max_file_bytes);
  if (!bytes.starts_with(heading)) {
    throw Error(fmt::format("{:?} is not from this version of Stretto", path.string()));
  }
  return wire::decode<RendezvousInfo>({.bytes = bytes.substr(heading.size())});
}

}  // namespace stretto::detail::inline launch
