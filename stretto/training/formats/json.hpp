// Reads JSON that may be damaged or hand-edited. What is wrong is refused by file and key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline training {

/// A JSON object and the file it came from. Copies share the parsed text. A getter returns nothing
/// for a key that is absent or null, and throws a UsageError for a value of another type.
class JsonObject {
 public:
  /// Refuses anything but an object, and keys that come twice.
  static JsonObject parse(std::string_view text, const std::filesystem::path& origin);
  static JsonObject read(const std::filesystem::path& file);

  /// Sorted.
  std::vector<std::string> keys() const;
  /// Present, and none of null, false, zero, "", [] and {}.
  bool is_set(const std::string& key) const;
  bool contains(const std::string& key) const;

  std::optional<bool> boolean(const std::string& key) const;
  std::optional<std::int64_t> integer(const std::string& key) const;
  std::optional<double> number(const std::string& key) const;
  std::optional<std::string> string(const std::string& key) const;
  std::optional<std::vector<std::int64_t>> integers(const std::string& key) const;
  std::optional<std::vector<std::string>> strings(const std::string& key) const;
  std::optional<JsonObject> object(const std::string& key) const;

  /// A copy in which `key` has that value.
  JsonObject with(const std::string& key, const Json& value) const;
  /// Indented, with a final newline.
  std::string dump() const;

  /// Throws a UsageError that reads `FILE: "KEY" is VALUE: WHY`.
  [[noreturn]] void refuse_key(const std::string& key, std::string_view why) const;

 private:
  struct Node;
  explicit JsonObject(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  std::shared_ptr<const Node> node_;
};

/// With U+FFFD for bytes that are not UTF-8.
std::string valid_utf8(std::string_view text);

}  // namespace stretto::detail::inline training
