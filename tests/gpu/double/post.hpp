// How the double's GPUs reach each other, in one process or many: by files in the job's folder.
// There is one queue from each GPU to each other, whatever the communicator, so order across
// communicators shows. A peer that has died is only silent.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace stretto::gpu_double {

/// One side's share in a call between two GPUs.
struct Note {
  enum class Role { collective, send, receive };

  std::string communicator;
  Role role = Role::collective;
  /// All that must be equal on both sides.
  std::string call;
  std::string payload;
};

/// Unlike any other in the job.
std::string unique_name();
/// Makes the file appear whole.
void publish(const std::string& name, const std::string& contents);
std::optional<std::string> look_up(const std::string& name);

class Post {
 public:
  const std::string& address() const { return address_; }
  /// All that one launch has for the peer.
  void send(const std::string& peer, const std::vector<Note>& notes);
  /// What is left of the peer's oldest launch that has any for this GPU.
  std::vector<Note>& inbox(const std::string& peer);

 private:
  struct Line {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    std::vector<Note> inbox;
  };

  std::string address_ = unique_name();
  std::map<std::string, Line> lines_;
};

}  // namespace stretto::gpu_double
