// A folder for one test's files, and a matcher for the refusal of bad ones.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "stretto/runtime/error.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail {

class Scratch {
 public:
  Scratch() {
    std::string pattern = ::testing::TempDir() + "stretto-XXXXXX";
    if (::mkdtemp(pattern.data()) == nullptr) throw Error("cannot create " + pattern);
    path_ = pattern;
  }
  ~Scratch() { std::filesystem::remove_all(path_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const std::filesystem::path& path() const { return path_; }

  /// Replaces the file if there is one.
  std::filesystem::path put(const std::string& name, std::string_view bytes) const {
    std::filesystem::remove(path_ / name);
    NewFile(path_ / name).write(bytes);
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

/// Matches a function that throws a UsageError of one line, which holds `words`.
inline auto refuses(const std::string& words) {
  return ::testing::ThrowsMessage<UsageError>(
      ::testing::AllOf(::testing::HasSubstr(words), ::testing::Not(::testing::HasSubstr("\n"))));
}

}  // namespace stretto::detail
