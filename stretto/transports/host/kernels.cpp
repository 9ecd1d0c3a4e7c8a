#include "stretto/transports/host/kernels.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace stretto::detail {
namespace {

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

constexpr std::uint32_t infinity_bits = 0x7f800000;
constexpr std::uint32_t magnitude_mask = 0x7fffffff;

// A format says how elements are stored, and in what they are combined. None of them branches, so
// that the compiler can vectorise the loop.
template <class T>
struct Plain {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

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

template <Reduction How, class T>
T combine(T left, T right) {
  if constexpr (How == Reduction::min || How == Reduction::max) {
    const bool is_better = How == Reduction::min ? left < right : left > right;
    return is_better || std::isnan(left) ? left : right;
  } else if constexpr (std::is_signed_v<T> && std::is_integral_v<T>) {
    return static_cast<T>(combine<How, std::make_unsigned_t<T>>(left, right));
  } else {
    return static_cast<T>(How == Reduction::sum ? left + right : left * right);
  }
}

/// Works on copies, which tells the compiler that nothing overlaps, and keeps them in registers.
template <class Format, Reduction How>
struct Block {
  static constexpr std::size_t bytes = 64;

  [[gnu::always_inline]] static void run(const std::byte* left, const std::byte* right,
                                         std::byte* out, std::size_t used) {
    std::array<typename Format::Stored, bytes / sizeof(typename Format::Stored)> lefts{};
    auto rights = lefts;
    std::memcpy(lefts.data(), left, used);
    std::memcpy(rights.data(), right, used);
    for (std::size_t i = 0; i < lefts.size(); ++i) {
      lefts[i] = Format::narrow(combine<How>(Format::widen(lefts[i]), Format::widen(rights[i])));
    }
    std::memcpy(out, lefts.data(), used);
  }
};

template <class Format, Reduction How>
void kernel(const std::byte* left, const std::byte* right, std::byte* out, std::size_t bytes) {
  using Step = Block<Format, How>;
  std::size_t done = 0;
  for (; done + Step::bytes <= bytes; done += Step::bytes) {
    Step::run(left + done, right + done, out + done, Step::bytes);
  }
  if (done < bytes) Step::run(left + done, right + done, out + done, bytes - done);
}

/// In the order of Reduction.
template <class Format>
constexpr std::array<Kernel, 4> kernels{
    &kernel<Format, Reduction::sum>, &kernel<Format, Reduction::product>,
    &kernel<Format, Reduction::min>, &kernel<Format, Reduction::max>};

}  // namespace

Kernel kernel_for(DType dtype, Reduction reduction) {
  // In the order of DType.
  static constexpr std::array all{kernels<Plain<std::uint8_t>>,
                                  kernels<Plain<std::int8_t>>,
                                  kernels<Plain<std::int32_t>>,
                                  kernels<Plain<std::int64_t>>,
                                  kernels<Float16>,
                                  kernels<BFloat16>,
                                  kernels<Plain<float>>,
                                  kernels<Plain<double>>};
  return all.at(static_cast<std::size_t>(dtype)).at(static_cast<std::size_t>(reduction));
}

}  // namespace stretto::detail
