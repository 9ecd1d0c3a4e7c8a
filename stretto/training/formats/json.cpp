#include "stretto/training/formats/json.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/support/text.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline training {
namespace {

/// It finds a key faster than Json does, which matters in a header with thousands of tensors.
using SortedJson = nlohmann::json;

/// Copying and printing a value recurse.
constexpr int max_depth = 64;
constexpr std::size_t max_bytes = 100'000'000;
constexpr std::size_t max_shown_bytes = 160;

std::string shortened(std::string text) {
  if (text.size() <= max_shown_bytes) return text;
  text.resize(max_shown_bytes);
  return valid_utf8(text) + "...";
}

bool is_integer(const SortedJson& value) {
  return value.is_number_unsigned()
             ? value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max()
             : value.is_number_integer();
}

SortedJson parse_strictly(std::string_view text, const std::filesystem::path& origin) {
  std::vector<std::set<std::string>> open_objects;
  const auto watch = [&](int depth, SortedJson::parse_event_t event, const SortedJson& value) {
    if (depth > max_depth) refuse(origin, fmt::format("JSON nested more than {} deep", max_depth));
    if (event == SortedJson::parse_event_t::object_start) open_objects.emplace_back();
    if (event == SortedJson::parse_event_t::object_end) open_objects.pop_back();
    if (event == SortedJson::parse_event_t::key &&
        !open_objects.back().insert(value.get<std::string>()).second) {
      refuse(origin, fmt::format("the key {} comes twice", shortened(value.dump())));
    }
    return true;
  };
  try {
    return SortedJson::parse(text, watch);
  } catch (const SortedJson::exception& error) {
    refuse(origin, "not valid JSON: " + shortened(valid_utf8(json_error_text(error))));
  }
}

}  // namespace

struct JsonObject::Node {
  SortedJson value;
  std::filesystem::path origin;
  /// The keys that lead here, for messages.
  std::string trail;

  const SortedJson* find(const std::string& key) const {
    const auto found = value.find(key);
    return found == value.end() || found->is_null() ? nullptr : &*found;
  }
};

JsonObject JsonObject::parse(std::string_view text, const std::filesystem::path& origin) {
  if (text.size() > max_bytes) refuse(origin, "JSON longer than 100 MB");
  SortedJson value = parse_strictly(text, origin);
  if (!value.is_object()) {
    refuse(origin, fmt::format("holds a JSON {}, where an object is needed", value.type_name()));
  }
  return JsonObject(std::make_shared<Node>(Node{std::move(value), origin, ""}));
}

JsonObject JsonObject::read(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  const std::string_view bytes = mapped.bytes();
  return parse(bytes.size() > max_bytes ? bytes : utf8_text(bytes, shown(file.native())), file);
}

std::vector<std::string> JsonObject::keys() const {
  std::vector<std::string> keys;
  keys.reserve(node_->value.size());
  for (const auto& item : node_->value.items()) keys.push_back(item.key());
  return keys;
}

bool JsonObject::is_set(const std::string& key) const {
  const SortedJson* value = node_->find(key);
  return value != nullptr && *value != SortedJson(value->type());
}

bool JsonObject::contains(const std::string& key) const { return node_->value.contains(key); }

std::optional<bool> JsonObject::boolean(const std::string& key) const {
  const SortedJson* value = node_->find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) refuse_key(key, "it must be true or false");
  return value->get<bool>();
}

std::optional<std::int64_t> JsonObject::integer(const std::string& key) const {
  const SortedJson* value = node_->find(key);
  if (value == nullptr) return std::nullopt;
  if (!is_integer(*value)) refuse_key(key, "it must be a whole number");
  return value->get<std::int64_t>();
}

std::optional<double> JsonObject::number(const std::string& key) const {
  const SortedJson* value = node_->find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number()) refuse_key(key, "it must be a number");
  return value->get<double>();
}

std::optional<std::string> JsonObject::string(const std::string& key) const {
  const SortedJson* value = node_->find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) refuse_key(key, "it must be a string");
  return value->get<std::string>();
}

std::optional<std::vector<std::int64_t>> JsonObject::integers(const std::string& key) const {
  const SortedJson* value = node_->find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_array() || !std::ranges::all_of(*value, is_integer)) {
    refuse_key(key, "it must be a list of whole numbers");
  }
  return value->get<std::vector<std::int64_t>>();
}

std::optional<std::vector<std::string>> JsonObject::strings(const std::string& key) const {
  const SortedJson* value = node_->find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_array() || !std::ranges::all_of(*value, &SortedJson::is_string)) {
    refuse_key(key, "it must be a list of strings");
  }
  return value->get<std::vector<std::string>>();
}

std::optional<JsonObject> JsonObject::object(const std::string& key) const {
  const SortedJson* value = node_->find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) refuse_key(key, "it must be an object");
  const std::string trail = fmt::format("{}{}: ", node_->trail, shortened(json_compact(key)));
  return JsonObject(std::make_shared<Node>(Node{*value, node_->origin, trail}));
}

JsonObject JsonObject::with(const std::string& key, const Json& value) const {
  auto copy = std::make_shared<Node>(*node_);
  copy->value[key] = parse_strictly(json_compact(value), node_->origin);
  return JsonObject(std::move(copy));
}

std::string JsonObject::dump() const { return node_->value.dump(2) + "\n"; }

void JsonObject::refuse_key(const std::string& key, std::string_view why) const {
  const std::string value = contains(key) ? shortened(node_->value.at(key).dump()) : "missing";
  refuse(node_->origin,
         fmt::format("{}{} is {}: {}", node_->trail, shortened(json_compact(key)), value, why));
}

std::string valid_utf8(std::string_view text) {
  const std::string json = json_compact(text);
  return SortedJson::parse(std::string_view(json)).get<std::string>();
}

}  // namespace stretto::detail::inline training
