#include "stretto/testing/session.hpp"

#include <cstdlib>
#include <fstream>
#include <random>

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "stretto/actors/faults/parse.hpp"
#include "stretto/launch/console/events.hpp"
#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline test_jobs {
namespace {

namespace fs = std::filesystem;

constexpr const char* failures_file = "failures.jsonl";
constexpr int max_failures_raised = 32;

// GoogleTest owns its listeners, and they outlast every test.
template <class Listener>
Listener& listen_with(std::unique_ptr<Listener> listener) {
  Listener& kept = *listener;
  ::testing::UnitTest::GetInstance()->listeners().Append(listener.release());
  return kept;
}

struct SessionOwner : ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& /*test*/) override { session.reset(); }
  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (session && result.failed()) session->note_failure();
  }

  std::unique_ptr<TestSession> session;
};

class Forwarder : public ::testing::EmptyTestEventListener {
 public:
  explicit Forwarder(fs::path file) : file_(std::move(file)) {}

 private:
  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (!result.failed()) return;
    const char* rank = std::getenv("RANK");
    const std::string message = fmt::format("on rank {}: {}", rank ? rank : "?", result.message());
    const char* source = result.file_name() ? result.file_name() : "";
    append_to(file_, json_line({source, result.line_number(), message}) + '\n');
  }

  fs::path file_;
};

}  // namespace

TestSession& TestSession::current() {
  const ::testing::TestInfo* test = ::testing::UnitTest::GetInstance()->current_test_info();
  if (test == nullptr) throw UsageError("stretto::testing works only inside a GoogleTest test");
  static SessionOwner& owner = listen_with(std::make_unique<SessionOwner>());
  if (!owner.session) {
    owner.session.reset(
        new TestSession(fmt::format("{}.{}", test->test_suite_name(), test->name())));
  }
  return *owner.session;
}

TestSession::TestSession(std::string test_name) : test_name_(std::move(test_name)) {
  if (const char* job = std::getenv(test_job_variable)) {
    root_ = own_job_.emplace(job).parent_path();
    return;
  }
  std::string name = fs::absolute(::testing::TempDir()) / "stretto-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw Error(fmt::format("cannot make {:?}: {}", name, last_system_error()));
  }
  root_ = name;
  fs::create_directory(user_folder());
}

TestSession::~TestSession() {
  std::error_code ignored;
  if (!own_job_) fs::remove_all(root_, ignored);
}

std::uint64_t TestSession::seed() {
  if (!seed_) seed_ = given_seed().value_or(std::random_device()());
  return *seed_;
}

void TestSession::note_failure() {
  if (!seed_ || own_job_ || std::exchange(named_seed_, seed_) == seed_) return;
  fmt::print("stretto: replay it with {}={} and --gtest_filter={}\n", seed_variable, *seed_,
             test_name_);
}

void forward_failures(const fs::path& job) {
  append_to(job / failures_file, "");
  listen_with(std::make_unique<Forwarder>(job / failures_file));
}

bool raise_failures(const fs::path& job) {
  std::ifstream file(job / failures_file);
  std::string line;
  for (int count = 0; count < max_failures_raised && std::getline(file, line); ++count) {
    const auto [source, number, message] =
        Json::parse(line).get<std::tuple<std::string, int, std::string>>();
    ADD_FAILURE_AT(source.c_str(), number) << message;
  }
  return file.is_open();
}

}  // namespace stretto::detail::inline test_jobs
