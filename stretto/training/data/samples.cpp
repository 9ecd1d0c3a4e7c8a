#include "stretto/training/data/samples.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline training {
namespace {

constexpr std::int64_t tokens_checked_at_once = 1 << 18;

const char* unit_of(const PinnedFile& file) { return file.are_bytes ? "byte" : "token"; }

}  // namespace

Samples::Samples(std::vector<PinnedReader> files, std::int64_t seq_len, std::int64_t vocabulary)
    : seq_len_(seq_len), vocabulary_(vocabulary) {
  const auto tokens_of = [](const PinnedReader& reader) { return reader.file().tokens; };
  if (const PinnedFile& longest = std::ranges::max_element(files, {}, tokens_of)->file();
      longest.tokens <= seq_len_) {
    refuse(longest.path,
           fmt::format("{}is shorter than one sample: it has {} {}s, and --seq-len {} needs {}",
                       files.size() > 1 ? "even this longest file " : "", longest.tokens,
                       unit_of(longest), seq_len_, seq_len_ + 1));
  }
  for (PinnedReader& reader : files) {
    const std::int64_t tokens = tokens_of(reader);
    if (tokens <= seq_len_) continue;
    parts_.push_back({std::move(reader), count_});
    count_ += (tokens - 1) / seq_len_;
  }
  if (parts_.size() < files.size()) {
    remark_ = fmt::format("{} of {} files are shorter than one sample, and are left out",
                          files.size() - parts_.size(), files.size());
  }
}

void Samples::read(std::int64_t index, std::span<std::int64_t> row) const {
  const Part& part = *std::prev(std::ranges::upper_bound(parts_, index, {}, &Part::first_sample));
  read_tokens(part, (index - part.first_sample) * seq_len_, row);
}

void Samples::verify() const {
  const std::scoped_lock lock(*reading_);
  for (const Part& part : parts_) part.reader.verify();
}

void Samples::check_vocabulary(std::int64_t most) const {
  if (are_bytes() && vocabulary_ > UINT8_MAX) return;
  std::vector<std::int64_t> tokens;
  for (const Part& part : parts_) {
    const std::int64_t all = part.reader.file().tokens;
    const std::int64_t end = std::min(all - ((all - 1) % seq_len_), std::max(most, seq_len_ + 1));
    for (std::int64_t first = 0; first < end; first += tokens_checked_at_once) {
      tokens.resize(std::min(tokens_checked_at_once, end - first));
      read_tokens(part, first, tokens);
    }
    most -= end;
  }
}

void Samples::read_tokens(const Part& part, std::int64_t first,
                          std::span<std::int64_t> tokens) const {
  const std::scoped_lock lock(*reading_);
  const PinnedFile& file = part.reader.file();
  const std::string bytes = part.reader.read(first, std::ssize(tokens));
  const IntegerArray values{bytes, file.element_bytes, file.is_signed, file.big_endian};
  // For text, report the offset as an editor counts it, which includes the byte order mark.
  const auto start = static_cast<std::int64_t>(file.are_bytes ? file.offset_bytes : 0) + first;
  for (std::int64_t index = 0; index < std::ssize(tokens); ++index) {
    const std::int64_t value = tokens[index] = values[index];
    if (value < 0 || value >= vocabulary_) {
      refuse(file.path, fmt::format("{} {} at offset {} is outside the model's vocabulary of {}",
                                    unit_of(file), value, start + index, vocabulary_));
    }
  }
}

}  // namespace stretto::detail::inline training
