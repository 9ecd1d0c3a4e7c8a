// A plan, for people and for programs.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "apps/plan/search.hpp"

namespace stretto::detail::inline apps {

struct ReportOptions {
  /// The most layouts in the table. JSON has them all.
  std::size_t rows = 10;
  /// Adds the first layout's schedule.
  bool has_timeline = false;
};

/// "31.4 GB", in powers of 1000.
std::string amount(double value, std::string_view unit = "B");
/// "weights 1.0 GB, gradients 2.0 GB", without the parts that are 0.
std::string parts_text(const MemoryParts& parts);

/// `estimates` are as plan() gives them.
std::string plan_text(const PlanRequest& request, const std::vector<Estimate>& estimates,
                      const ReportOptions& options);
std::string plan_json(const PlanRequest& request, const std::vector<Estimate>& estimates,
                      const ReportOptions& options);

}  // namespace stretto::detail::inline apps
