// Runs part of a test on real ranks. The test's program is started again under `stretto run`, runs
// the same test up to the same call, and there runs the body. So all that a test does before such a
// call must be repeatable.
#pragma once

#include <functional>
#include <string>

#include <gmock/gmock.h>

#include "stretto/tensors/world.hpp"
#include "stretto/testing.hpp"

namespace stretto::testing {

using Body = std::function<void(World&)>;

/// Expects every rank to finish with no failed expectation.
void on_ranks(int count, const Body& body);

/// The same on the GPU double, in tests/gpu/double. With STRETTO_TEST_GPU=1, so are the others
/// here.
void on_gpu_ranks(int count, const Body& body);
/// Ranks with a GPU each, for a test that needs more of launch().
Job gpu_job(int count);

/// Expects the job to fail with status 1 or 2, and all that it printed to match.
void fails_on_ranks(int count, const ::testing::Matcher<std::string>& output, const Body& body);

}  // namespace stretto::testing
