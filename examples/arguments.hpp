// The examples' command lines: a few words, by position.
#pragma once

#include <charconv>
#include <map>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <stretto/stretto.hpp>

class Arguments {
 public:
  /// `usage` is shown unless there are from `least` to `most` arguments.
  Arguments(int argc, char** argv, int least, int most, const std::string& usage)
      : words_(argv + 1, argv + argc) {
    if (argc - 1 < least || argc - 1 > most) throw stretto::UsageError("usage: " + usage);
  }

  const std::string& word(std::size_t index) const { return words_.at(index); }

  int count(std::size_t index, int otherwise) const {
    if (index >= words_.size()) return otherwise;
    const std::string& word = words_[index];
    int value = 0;
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, value).ptr == end && value > 0) return value;
    throw stretto::UsageError(fmt::format("{:?} is not a whole number above 0", word));
  }

  stretto::Sharding sharding(std::size_t index) const {
    using enum stretto::Sharding;
    if (index >= words_.size()) return fsdp;
    const std::map<std::string, stretto::Sharding> modes{
        {"ddp", ddp}, {"zero1", zero1}, {"zero2", zero2}, {"fsdp", fsdp}};
    if (const auto mode = modes.find(words_[index]); mode != modes.end()) return mode->second;
    throw stretto::UsageError(fmt::format("{:?} is not ddp, zero1, zero2 or fsdp", words_[index]));
  }

 private:
  std::vector<std::string> words_;
};
