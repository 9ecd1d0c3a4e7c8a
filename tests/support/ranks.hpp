// Runs part of a test on real ranks. The test's program is started again under `stretto run`, runs
// the same test up to the same call, and there runs the body. So all that a test does before such a
// call must be repeatable.
#pragma once

#include <functional>
#include <string>

#include <gmock/gmock.h>

#include "stretto/tensors/world.hpp"

namespace stretto::testing {

using Body = std::function<void(World&)>;

/// Expects every rank to finish with no failed expectation.
void on_ranks(int count, const Body& body);

/// Expects the job to fail with status 1 or 2, and all that it printed to match.
void fails_on_ranks(int count, const ::testing::Matcher<std::string>& output, const Body& body);

}  // namespace stretto::testing
