#include "stretto/transports/host/kernels.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "stretto/transports/host/half_floats.hpp"

namespace stretto::detail::inline transports {
namespace {

// A format says how elements are stored, and in what they are combined. None of them branches, so
// that the compiler can vectorise the loop.
template <class T>
struct Plain {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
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

template <class Step>
[[gnu::always_inline]] inline void sweep(const std::byte* left, const std::byte* right,
                                         std::byte* out, std::size_t bytes) {
  std::size_t done = 0;
  for (; done + Step::bytes <= bytes; done += Step::bytes) {
    Step::run(left + done, right + done, out + done, Step::bytes);
  }
  if (done < bytes) Step::run(left + done, right + done, out + done, bytes - done);
}

// Elements are combined one by one, so every width of vector gives the same bits.
template <class Format, Reduction How>
struct Variants {
  static void plain(const std::byte* left, const std::byte* right, std::byte* out,
                    std::size_t bytes) {
    sweep<Block<Format, How>>(left, right, out, bytes);
  }
#ifdef __x86_64__
  [[gnu::target("avx2")]] static void wide(const std::byte* left, const std::byte* right,
                                           std::byte* out, std::size_t bytes) {
    sweep<Block<Format, How>>(left, right, out, bytes);
  }
  static Kernel best() { return __builtin_cpu_supports("avx2") ? &wide : &plain; }
#else
  static Kernel best() { return &plain; }
#endif
};

/// In the order of Reduction.
template <class Format>
constexpr std::array kernels{
    &Variants<Format, Reduction::sum>::best, &Variants<Format, Reduction::product>::best,
    &Variants<Format, Reduction::min>::best, &Variants<Format, Reduction::max>::best};

}  // namespace

void copy_past_cache(const std::byte* from, std::byte* to, std::size_t bytes) {
#ifdef __x86_64__
  constexpr std::size_t line = 64;
  const std::size_t head = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % line);
  const std::size_t end = head + ((bytes - head) / line * line);
  std::memcpy(to, from, head);
  for (std::size_t done = head; done < end; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
  _mm_sfence();
  std::memcpy(to + end, from + end, bytes - end);
#else
  std::memcpy(to, from, bytes);
#endif
}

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
  return all.at(static_cast<std::size_t>(dtype)).at(static_cast<std::size_t>(reduction))();
}

}  // namespace stretto::detail::inline transports
