// A file in which rank 0 tells the other external ranks where it listens, and the job's secret.
// Only its owner can read it, and a reader refuses a file of another user. A file that a killed job
// has left behind does no harm, and the next job of that name replaces it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "stretto/transports/secret.hpp"

namespace stretto::detail::inline launch {

struct RendezvousInfo {
  /// Rank 0 is at one of these addresses and ports.
  std::vector<std::string> addresses;
  std::vector<std::uint16_t> ports;
  Secret secret{};
};

/// The file appears atomically, and is removed when this object is destroyed.
class RendezvousFile {
 public:
  RendezvousFile(std::filesystem::path path, const RendezvousInfo& info);
  ~RendezvousFile();
  RendezvousFile(const RendezvousFile&) = delete;
  RendezvousFile& operator=(const RendezvousFile&) = delete;

 private:
  std::filesystem::path path_;
};

/// Throws if the file does not exist yet.
RendezvousInfo read_rendezvous_file(const std::filesystem::path& path);

}  // namespace stretto::detail::inline launch
