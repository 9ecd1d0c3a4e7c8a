// What real and simulated test jobs share: their hosts, and a report made from the launcher's
// events.
#pragma once

#include <istream>

#include "stretto/launch/job.hpp"
#include "stretto/testing.hpp"

namespace stretto::detail::inline test_jobs {

/// Throws UsageError.
std::vector<Host> hosts_of(const testing::Job& job);

/// Fails the test for each of the job's faults that `events` do not show.
testing::Report make_report(const testing::Job& job, int status, std::string output,
                            std::istream& events);

}  // namespace stretto::detail::inline test_jobs
