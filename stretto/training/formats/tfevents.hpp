// TensorBoard's event files: protocol buffers, each framed with its length and two checksums. Only
// the few fields that Stretto writes are known here.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace stretto::detail::inline training::tfevents {

struct Moment {
  std::int64_t step = 0;
  /// Unix time.
  double time = 0;
};

/// Of finite values, in bins of equal width from `least` to `greatest`.
struct Histogram {
  double least = 0;
  double greatest = 0;
  double sum = 0;
  double sum_of_squares = 0;
  std::vector<double> counts;
};

// Each gives whole records, to be appended to a file.

/// What a file begins with. It tells readers to drop what earlier files have from that step on.
std::string opening(Moment first);
std::string scalar(Moment moment, std::string_view tag, float value);
std::string histogram(Moment moment, std::string_view tag, const Histogram& values);
std::string text(Moment moment, std::string_view tag, std::string_view markdown);

struct Visitor {
  std::function<void(std::int64_t first_step)> opening;
  std::function<void(Moment moment, std::string_view tag, float value)> scalar;
};

/// Passes over all else, and stops at a record that is cut short or damaged, as TensorBoard does.
void read(std::string_view file, const Visitor& visit);

}  // namespace stretto::detail::inline training::tfevents
