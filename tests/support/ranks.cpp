#include "tests/support/ranks.hpp"

#include "stretto/testing.hpp"

namespace stretto::testing {
namespace {

// The timeouts are long because the machine may be busy with other tests.
Report launch_on(int count, const Body& body) {
  return launch({.ranks = count,
                 .heartbeat_timeout = std::chrono::minutes(2),
                 .flags = {"--threads", "1", "--stall-timeout", "120"}},
                body);
}

}  // namespace

void on_ranks(int count, const Body& body) {
  const Report report = launch_on(count, body);
  EXPECT_EQ(report.status, 0) << "on " << count << " ranks:\n" << report.output;
}

void fails_on_ranks(int count, const ::testing::Matcher<std::string>& output, const Body& body) {
  const Report report = launch_on(count, body);
  EXPECT_THAT(report.status, ::testing::AnyOf(1, 2)) << report.output;
  EXPECT_THAT(report.output, output) << "on " << count << " ranks";
}

}  // namespace stretto::testing
