#include "stretto/transports/host/kernels.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "tests/transports/cluster.hpp"

namespace stretto::detail {
namespace {

using testing::Each;

constexpr std::array reductions{Reduction::sum, Reduction::product, Reduction::min, Reduction::max};

/// Long enough for whole blocks and a tail, at an odd address.
template <class T>
std::vector<T> combined(DType dtype, Reduction how, T left, T right) {
  const Buffer lefts = buffer_of(std::vector<T>(131, left));
  const Buffer rights = buffer_of(std::vector<T>(131, right));
  const Buffer out = Buffer::allocate(lefts.bytes + 1).slice(1, lefts.bytes);
  kernel_for(dtype, how)(lefts.data, rights.data, out.data, out.bytes);
  return values_of<T>(Buffer::copy_of(out.as<const std::byte>()));
}

template <class T>
void expect_results(DType dtype, T left, T right, std::array<T, 4> expected) {
  EXPECT_EQ(size_of(dtype), sizeof(T));
  for (std::size_t i = 0; i < reductions.size(); ++i) {
    EXPECT_THAT(combined(dtype, reductions[i], left, right), Each(expected[i])) << name_of(dtype);
  }
}

TEST(Kernels, EveryPlainTypeAndReduction) {
  constexpr std::int64_t large = std::int64_t{1} << 40;
  expect_results<std::uint8_t>(DType::uint8, 200, 100, {44, 32, 100, 200});
  expect_results<std::int8_t>(DType::int8, -100, 3, {-97, -44, -100, 3});
  expect_results<std::int32_t>(DType::int32, 70'000, -3, {69'997, -210'000, -3, 70'000});
  expect_results<std::int64_t>(DType::int64, large, -2, {large - 2, -2 * large, -2, large});
  expect_results<float>(DType::float32, 1.5, -2, {-0.5, -3, -2, 1.5});
  expect_results<double>(DType::float64, 1.5, -2, {-0.5, -3, -2, 1.5});
}

TEST(Kernels, MinAndMaxPassANanOn) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  for (const Reduction how : {Reduction::min, Reduction::max}) {
    EXPECT_THAT(combined(DType::float32, how, nan, 1.0F), Each(testing::IsNan()));
    EXPECT_THAT(combined(DType::float32, how, 1.0F, nan), Each(testing::IsNan()));
  }
}

/// A 16-bit float by its definition, in doubles.
struct SmallFloat {
  double value(std::uint16_t bits) const {
    const int exponent = (bits & 0x7fff) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    double magnitude = std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                                  std::max(exponent, 1) - bias - fraction_bits);
    if (exponent > 2 * bias) magnitude = fraction == 0 ? INFINITY : NAN;
    return bits & 0x8000 ? -magnitude : magnitude;
  }
  double round(double exact) const {
    if (exact == 0 || !std::isfinite(exact)) return exact;
    const double unit = std::ldexp(1, std::max(std::ilogb(exact), 1 - bias) - fraction_bits);
    const double rounded = std::nearbyint(exact / unit) * unit;
    return std::abs(rounded) >= std::ldexp(1, bias + 1) ? exact * INFINITY : rounded;
  }

  DType dtype;
  int fraction_bits;
  int bias;
};

TEST(Kernels, ACopyPastTheCacheMayBeginAndEndAnywhere) {
  std::vector<std::uint8_t> values(400);
  std::iota(values.begin(), values.end(), 1);
  const Buffer from = buffer_of(values);
  for (std::size_t offset = 0; offset < 70; ++offset) {
    for (const std::size_t bytes : {0, 1, 63, 64, 129, 300}) {
      std::vector<std::uint8_t> expected(values.size());
      const Buffer to = buffer_of(expected);
      copy_past_cache(from.data + 3, to.data + offset, bytes);
      std::copy_n(&values[3], bytes, &expected[offset]);
      ASSERT_TRUE(std::ranges::equal(to.as<std::uint8_t>(), expected)) << offset << ", " << bytes;
    }
  }
}

TEST(Kernels, EverySixteenBitFloatCombinesThroughFp32) {
  std::vector<std::uint16_t> lefts(1 << 16);
  std::iota(lefts.begin(), lefts.end(), 0);
  std::vector<std::uint16_t> rights = lefts;
  std::seed_seq seed{1};
  std::ranges::shuffle(rights, std::mt19937(seed));
  for (const SmallFloat format : {SmallFloat{DType::float16, 10, 15}, {DType::bfloat16, 7, 127}}) {
    for (std::size_t how = 0; how < reductions.size(); ++how) {
      const Buffer out = buffer_of(lefts);
      kernel_for(format.dtype, reductions[how])(out.data, buffer_of(rights).data, out.data,
                                                out.bytes);
      for (const std::uint16_t i : lefts) {
        const auto left = static_cast<float>(format.value(i));
        const auto right = static_cast<float>(format.value(rights[i]));
        const std::array exact{left + right, left * right, std::min(left, right),
                               std::max(left, right)};
        const double expected =
            std::isnan(left) || std::isnan(right) ? NAN : format.round(exact[how]);
        const double got = format.value(out.as<std::uint16_t>()[i]);
        ASSERT_TRUE(got == expected || (std::isnan(got) && std::isnan(expected)))
            << name_of(format.dtype) << ": " << left << " and " << right << " gave " << got;
      }
    }
  }
}

}  // namespace
}  // namespace stretto::detail
