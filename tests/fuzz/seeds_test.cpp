// A fuzzer that starts from inputs which are refused at once would prove little.
#include <gtest/gtest.h>

#include "stretto/runtime/error.hpp"
#include "tests/fuzz/targets.hpp"

namespace stretto::detail {
namespace {

TEST(FuzzTargets, AcceptTheirSeedsAndRefuseAnEmptyInput) {
  for (const auto& [name, target] : fuzz_targets()) {
    for (const std::string& seed : target.seeds) EXPECT_NO_THROW(target.parse(seed)) << name;
    EXPECT_THROW(target.parse(""), Error) << name;
  }
}

}  // namespace
}  // namespace stretto::detail
