#include "stretto/testing/reports.hpp"

#include <set>

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

namespace stretto::detail::inline test_jobs {
namespace {

// A job that was refused before it started records no event, so its cause is taken from the
// launcher's last report.
std::string last_report(const std::string& output) {
  const std::string prefix = "\nstretto: ";
  const std::string text = "\n" + output;
  const std::size_t at = text.rfind(prefix);
  if (at == std::string::npos) return "";
  const std::string report = text.substr(at + prefix.size());
  return report.substr(0, report.find_last_not_of('\n') + 1);
}

}  // namespace

std::vector<Host> hosts_of(const testing::Job& job) {
  if (job.hosts < 1 || job.hosts > std::min(job.ranks, max_hosts) || job.ranks > max_ranks) {
    throw UsageError(fmt::format("a job cannot have {} ranks on {} hosts", job.ranks, job.hosts));
  }
  if (job.hosts == 1) return {{"localhost", job.ranks}};
  std::vector<Host> hosts;
  hosts.reserve(job.hosts);
  for (int host = 0; host < job.hosts; ++host) {
    hosts.push_back({fmt::format("host{}", host), (job.ranks + job.hosts - 1 - host) / job.hosts});
  }
  return hosts;
}

testing::Report make_report(const testing::Job& job, int status, std::string output,
                            std::istream& events) {
  testing::Report report{.status = status, .output = std::move(output)};
  std::multiset<std::string> unfired(job.faults.begin(), job.faults.end());
  for (std::string line; std::getline(events, line);) {
    const auto event = nlohmann::json::parse(line);
    const std::string kind = event.at("event");
    if (kind == "failure" && report.cause.empty()) report.cause = event.at("cause");
    if (kind == "restart") report.restarts = event.at("restarts");
    if (kind == "replace") ++report.restarts_alone;
    if (kind == "fault") unfired.extract(report.faults.emplace_back(event.at("fault")));
  }
  if (status != 0 && report.cause.empty()) report.cause = last_report(report.output);
  for (const std::string& spec : unfired) {
    ADD_FAILURE() << "the fault " << spec << " never fired; the job printed:\n" << report.output;
  }
  return report;
}

}  // namespace stretto::detail::inline test_jobs
