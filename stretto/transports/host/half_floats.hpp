// The two 16-bit floats, to and from fp32, rounding to even. Neither way branches, so loops over
// them can be vectorised.
#pragma once

#include <bit>
#include <cstdint>

namespace stretto::detail::inline transports {

inline std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
inline float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

constexpr std::uint32_t infinity_bits = 0x7f800000;
constexpr std::uint32_t magnitude_mask = 0x7fffffff;

struct BFloat16 {
  using Stored = std::uint16_t;
  static float widen(Stored value) { return float_of(std::uint32_t{value} << 16); }
  static Stored narrow(float value) {
    const std::uint32_t bits = bits_of(value);
    const std::uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return static_cast<Stored>((bits & magnitude_mask) > infinity_bits ? 0x7fc0 : rounded);
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  /// The difference of the two exponents' biases, where fp32 keeps its exponent.
  static constexpr std::uint32_t rebias = (127 - 15) << 23;

  static float widen(Stored value) {
    const std::uint32_t magnitude = value & 0x7fffU;
    const std::uint32_t subnormal =
        bits_of(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    std::uint32_t bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
    bits |= magnitude >= 0x7c00 ? infinity_bits : 0;
    return float_of(bits | ((value & 0x8000U) << 16));
  }

  static Stored narrow(float value) {
    const std::uint32_t magnitude = bits_of(value) & magnitude_mask;
    // The last bit of 0.5 is worth 2^-24, so adding it rounds to a whole number of those.
    const std::uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
    const std::uint32_t normal = (magnitude - rebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    std::uint32_t bits = magnitude < bits_of(0x1p-14F) ? subnormal : normal;
    bits = magnitude >= bits_of(0x1p16F) ? 0x7c00 : bits;
    bits = magnitude > infinity_bits ? 0x7e00 : bits;
    return static_cast<Stored>(bits | ((bits_of(value) >> 16) & 0x8000));
  }
};

}  // namespace stretto::detail::inline transports
