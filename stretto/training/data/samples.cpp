#include "stretto/training/data/samples.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

constexpr int reads_per_mapping = 128;

const char* unit_of(const Tokens& tokens) { return tokens.are_bytes ? "byte" : "token"; }

}  // namespace

Samples::Samples(std::vector<fs::path> files, DataFormat format, std::int64_t seq_len,
                 std::int64_t vocabulary)
    : seq_len_(seq_len), vocabulary_(vocabulary) {
  const std::size_t count = files.size();
  open_ = [files = std::move(files), format](std::size_t file) {
    return open_tokens(files[file], format);
  };
  survey(count);
}

Samples::Samples(const Tokens& tokens, std::int64_t seq_len, std::int64_t vocabulary)
    : open_([tokens](std::size_t /*file*/) { return tokens; }),
      seq_len_(seq_len),
      vocabulary_(vocabulary) {
  survey(1);
}

void Samples::survey(std::size_t files) {
  Tokens longest = open_(0);
  are_bytes_ = longest.are_bytes;
  for (std::size_t file = 0; file < files; ++file) {
    const Tokens tokens = open_(file);
    if (tokens.are_bytes != are_bytes_) {
      refuse(tokens.origin,
             fmt::format("holds {}s, and {} holds {}s; one model cannot take both", unit_of(tokens),
                         shown(longest.origin.native()), unit_of(longest)));
    }
    if (tokens.has_crlf && remarks_.empty()) {
      remarks_.push_back(
          fmt::format("{} has CRLF line ends, and each CR is a token; convert it to LF, or pass "
                      "--data-format text if that is meant",
                      shown(tokens.origin.native())));
    }
    const std::int64_t size = tokens.values.size();
    if (size > longest.values.size()) longest = tokens;
    if (size <= seq_len_) continue;
    parts_.push_back({.file = file, .tokens = size, .first_sample = count_});
    count_ += (size - 1) / seq_len_;
  }
  if (parts_.empty()) {
    refuse(longest.origin,
           fmt::format("{}is shorter than one sample: it has {} {}s, and --seq-len {} needs {}",
                       files > 1 ? "even this longest file " : "", longest.values.size(),
                       unit_of(longest), seq_len_, seq_len_ + 1));
  }
  if (parts_.size() < files) {
    remarks_.push_back(fmt::format("{} of {} files are shorter than one sample, and are left out",
                                   files - parts_.size(), files));
  }
}

void Samples::read(std::int64_t index, std::span<std::int64_t> row) const {
  const Part& part = *std::prev(std::ranges::upper_bound(parts_, index, {}, &Part::first_sample));
  const std::scoped_lock lock(mapped_->mutex);
  if (++mapped_->reads == reads_per_mapping) {
    mapped_->files.clear();
    mapped_->reads = 0;
  }
  if (!mapped_->files.contains(part.file)) mapped_->files.emplace(part.file, reopen(part));
  const Tokens& tokens = mapped_->files.at(part.file);
  std::int64_t offset = (index - part.first_sample) * seq_len_;
  for (std::int64_t& place : row) place = token(tokens, offset++);
}

void Samples::check_vocabulary(std::int64_t most) const {
  if (are_bytes_ && vocabulary_ > UINT8_MAX) return;
  for (const Part& part : parts_) {
    const Tokens tokens = reopen(part);
    const std::int64_t used = part.tokens - ((part.tokens - 1) % seq_len_);
    const std::int64_t end = std::min(used, std::max(most, seq_len_ + 1));
    for (std::int64_t index = 0; index < end; ++index) token(tokens, index);
    most -= end;
  }
}

Tokens Samples::reopen(const Part& part) const {
  Tokens tokens = open_(part.file);
  if (tokens.values.size() != part.tokens) {
    refuse(tokens.origin, fmt::format("has changed during the run, from {} {}s to {}", part.tokens,
                                      unit_of(tokens), tokens.values.size()));
  }
  return tokens;
}

std::int64_t Samples::token(const Tokens& tokens, std::int64_t index) const {
  const std::int64_t value = tokens.values[index];
  if (value < 0 || value >= vocabulary_) {
    refuse(tokens.origin,
           fmt::format("{} {} at offset {} is outside the model's vocabulary of {}",
                       unit_of(tokens), value, tokens.skipped_bytes + index, vocabulary_));
  }
  return value;
}

}  // namespace stretto::detail
