#include "stretto/training/data/jsonl.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/support/json_text.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline training {
namespace {

constexpr std::uint64_t bytes_between_marks = 16 << 10;
constexpr std::uint64_t bytes_indexed_at_once = 1 << 20;
constexpr std::size_t max_line_bytes = 100'000'000;

// Python writes NaN and Infinity, which JSON lacks. Only the text matters here.
std::string with_only_finite_numbers(std::string_view line) {
  std::string json(line);
  bool is_quoted = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    if (json[at] == '"') is_quoted = !is_quoted;
    if (json[at] == '\\') ++at;
    if (is_quoted) continue;
    for (const std::string_view word : {"NaN", "Infinity"}) {
      if (line.substr(std::min(at, line.size())).starts_with(word))
        json.replace(at, word.size(), word.size(), '1');
    }
  }
  return json;
}

}  // namespace

JsonlIndex::JsonlIndex(const Read& read, std::uint64_t bytes, std::string path)
    : path_(std::move(path)) {
  Mark next;
  std::string held;
  for (std::uint64_t done = 0; done < bytes;) {
    const std::string piece = read(done, std::min(bytes_indexed_at_once, bytes - done));
    done += piece.size();
    held += piece;
    if (held.size() > max_line_bytes)
      throw UsageError(fmt::format("{}:{}: is longer than 100 MB", shown(path_), next.line));
    if (done < bytes && piece.find('\n') == piece.npos) continue;
    const std::size_t whole = done == bytes ? held.size() : held.rfind('\n') + 1;
    for (std::string_view lines(held.data(), whole); !lines.empty(); ++next.line) {
      if (next.offset - marks_.back().offset >= bytes_between_marks) marks_.push_back(next);
      const std::size_t before = lines.size();
      next.text_offset += std::ssize(take_text(lines, next.line));
      next.offset += before - lines.size();
    }
    held.erase(0, whole);
  }
  marks_.push_back(next);
}

std::string JsonlIndex::text(const Read& read, std::int64_t first, std::int64_t count) const {
  const Mark& from = *std::prev(std::ranges::upper_bound(marks_, first, {}, &Mark::text_offset));
  const auto to = std::ranges::lower_bound(marks_, first + count, {}, &Mark::text_offset);
  const std::string bytes = to == marks_.end() ? "" : read(from.offset, to->offset - from.offset);
  const std::int64_t skipped = first - from.text_offset;
  std::string text;
  std::string_view lines = bytes;
  for (std::int64_t line = from.line; std::ssize(text) < skipped + count; ++line) {
    if (lines.empty()) refuse(path_, "has changed: it has less text than the run began with");
    text += take_text(lines, line);
  }
  return text.substr(skipped, count);
}

std::string JsonlIndex::take_text(std::string_view& lines, std::int64_t number) const {
  const std::string_view line = lines.substr(0, std::min(lines.find('\n'), lines.size()) + 1);
  lines.remove_prefix(line.size());
  if (line.find_first_not_of(" \t\r\n") == line.npos) return "";
  const auto refuse_line = [&](std::string_view why) {
    throw UsageError(
        fmt::format(R"({}:{}: is not a JSON object with a "text": {})", shown(path_), number, why));
  };
  nlohmann::json row;
  try {
    row = nlohmann::json::parse(with_only_finite_numbers(line));
  } catch (const nlohmann::json::exception& error) {
    refuse_line(shown(json_error_text(error).substr(0, 200)));
  }
  const auto found = row.find("text");
  if (found == row.end()) refuse_line("it has no such key");
  if (!found->is_string()) refuse_line(fmt::format("that is of type {}", found->type_name()));
  const auto& text = found->get_ref<const std::string&>();
  return text.empty() ? "" : text + '\n';
}

}  // namespace stretto::detail::inline training
