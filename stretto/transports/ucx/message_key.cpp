#include "stretto/transports/ucx/message_key.hpp"

#include <algorithm>
#include <cstring>

#include <openssl/evp.h>

namespace stretto::detail::inline transports {
namespace {

constexpr std::size_t most_bytes_per_call = std::size_t{1} << 30;

enum class Use : std::uint8_t { header, text };
enum class Direction : std::uint8_t { open, seal };

std::array<std::uint8_t, 12> nonce_of(const PartHeader& header, Use use) {
  const std::uint64_t count = (2 * header.number) + static_cast<std::uint64_t>(use);
  std::array<std::uint8_t, 12> nonce{};
  static_assert(sizeof nonce == sizeof count + sizeof header.from);
  std::memcpy(nonce.data(), &count, sizeof count);
  std::memcpy(nonce.data() + sizeof count, &header.from, sizeof header.from);
  return nonce;
}

}  // namespace

struct MessageKey::Cipher {
  /// Sealing writes `mac`, and opening checks it. Both cover the header, `bytes` and the text.
  bool run(Direction direction, Use use, const PartHeader& header, std::uint64_t bytes,
           std::span<char> text, Mac& mac) const {
    EVP_CIPHER_CTX* own = context.get();
    const auto update = [own](void* out, const void* in, std::size_t size) {
      int written = 0;
      return EVP_CipherUpdate(own, static_cast<std::uint8_t*>(out), &written,
                              static_cast<const std::uint8_t*>(in), static_cast<int>(size)) == 1;
    };
    const auto exchange_mac = [&](int command) {
      return EVP_CIPHER_CTX_ctrl(own, command, sizeof mac, mac.data()) == 1;
    };
    bool is_sound = EVP_CipherInit_ex(own, nullptr, nullptr, nullptr, nonce_of(header, use).data(),
                                      static_cast<int>(direction)) == 1 &&
                    update(nullptr, &header, sizeof header) &&
                    update(nullptr, &bytes, sizeof bytes);
    while (is_sound && !text.empty()) {
      const std::size_t size = std::min(text.size(), most_bytes_per_call);
      is_sound = update(text.data(), text.data(), size);
      text = text.subspan(size);
    }
    Mac unused{};
    int written = 0;
    return is_sound && (direction == Direction::seal || exchange_mac(EVP_CTRL_AEAD_SET_TAG)) &&
           EVP_CipherFinal_ex(own, unused.data(), &written) == 1 &&
           (direction == Direction::open || exchange_mac(EVP_CTRL_AEAD_GET_TAG));
  }

  std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> context{EVP_CIPHER_CTX_new(),
                                                                          &EVP_CIPHER_CTX_free};
};

MessageKey::MessageKey(const Secret& secret) {
  const Secret key = derive_secret(secret, "messages");
  std::memcpy(&tag_offset_, derive_secret(secret, "tags").data(), sizeof tag_offset_);
  cipher_ = std::make_unique<Cipher>();
  EVP_CIPHER_CTX* context = cipher_->context.get();
  check_openssl(context != nullptr && EVP_CipherInit_ex(context, EVP_aes_256_gcm(), nullptr,
                                                        key.data(), nullptr, 1) == 1,
                "set up AES-GCM");
}

MessageKey::~MessageKey() = default;

Mac MessageKey::sign(const PartHeader& header, std::uint64_t bytes) {
  Mac mac{};
  check_openssl(cipher_->run(Direction::seal, Use::header, header, bytes, {}, mac),
                "sign a message");
  return mac;
}

bool MessageKey::verify(const PartHeader& header, std::uint64_t bytes, const Mac& mac) {
  Mac given = mac;
  return cipher_->run(Direction::open, Use::header, header, bytes, {}, given);
}

void MessageKey::encrypt(const PartHeader& header, std::string& text) {
  Mac mac{};
  check_openssl(cipher_->run(Direction::seal, Use::text, header, text.size(), text, mac),
                "encrypt a message");
  text.append(reinterpret_cast<const char*>(mac.data()), mac.size());
}

bool MessageKey::decrypt(const PartHeader& header, std::string& text) {
  Mac mac{};
  if (text.size() < mac.size()) return false;
  std::memcpy(mac.data(), text.data() + text.size() - mac.size(), mac.size());
  text.resize(text.size() - mac.size());
  return cipher_->run(Direction::open, Use::text, header, text.size(), text, mac);
}

}  // namespace stretto::detail::inline transports
