// The key of the messages to one rank, for AES-256-GCM by OpenSSL. UCX lets in whoever reaches its
// port, so a rank that opens one draws a key, and publishes it with its address over the job's
// encrypted control connections. Only ranks of the job, and of its present generation, learn it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "stretto/runtime/types.hpp"
#include "stretto/transports/secret.hpp"

namespace stretto::detail::inline transports {

/// A packet travels as one active message for its bytes and one for each buffer. UCX keeps no order
/// among them, so they are numbered.
struct PartHeader {
  std::uint64_t number = 0;
  Rank from = 0;
  std::uint32_t parts_to_follow = 0;
};

using Mac = std::array<std::uint8_t, 16>;

/// The sender and the number make the nonce, so a sender uses a number for one part only.
class MessageKey {
 public:
  explicit MessageKey(const Secret& secret);
  ~MessageKey();

  /// Vouches for a part's header and size, so that a stranger's is dropped before it is fetched.
  Mac sign(const PartHeader& header, std::uint64_t bytes);
  bool verify(const PartHeader& header, std::uint64_t bytes, const Mac& mac);

  /// In place. It grows by a Mac.
  void encrypt(const PartHeader& header, std::string& text);
  /// False if it was altered.
  bool decrypt(const PartHeader& header, std::string& text);

  /// Added to the tags of transfers to this rank, so that they cannot be guessed.
  std::uint64_t tag_offset() const { return tag_offset_; }

 private:
  struct Cipher;
  std::unique_ptr<Cipher> cipher_;
  std::uint64_t tag_offset_ = 0;
};

}  // namespace stretto::detail::inline transports
