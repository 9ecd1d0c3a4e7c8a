#include "stretto/training/checkpoints/format/manifest.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline training {
namespace {

constexpr const char* format_name = "stretto-checkpoint";

std::uint64_t checksum_of(const Manifest& manifest) {
  std::string text = std::to_string(manifest.step);
  for (const auto& [bytes, header] : manifest.shards)
    text += fmt::format(" {} {:016x}", bytes, header);
  return hash_bytes(text);
}

}  // namespace

std::string shard_name(std::size_t index) { return fmt::format("shard-{:05}.safetensors", index); }

std::string format_manifest(const Manifest& manifest) {
  Json::object_t shards;
  shards.reserve(manifest.shards.size());
  for (const auto& [bytes, header] : manifest.shards) {
    shards.emplace_back(shard_name(shards.size()),
                        Json{{"bytes", bytes}, {"header_xxh3", format_checksums({header})}});
  }
  return json_indented({{"format", format_name},
                        {"version", checkpoint_version},
                        {"step", manifest.step},
                        {"shards", std::move(shards)},
                        {"xxh3", format_checksums({checksum_of(manifest)})}});
}

Manifest parse_manifest(std::string_view text, const std::filesystem::path& origin) {
  const JsonObject json = JsonObject::parse(text, origin);
  if (json.string("format") != format_name)
    json.refuse_key("format", "this is no checkpoint of Stretto's");
  check_version(json);
  Manifest manifest{.step = json.integer("step").value_or(-1)};
  if (manifest.step < 0) json.refuse_key("step", "it must be 0 or more");
  const auto shards = json.object("shards");
  const std::size_t count = shards ? shards->keys().size() : 0;
  if (count == 0) json.refuse_key("shards", "a checkpoint has one or more");
  for (std::size_t index = 0; index < count; ++index) {
    const auto shard = shards->object(shard_name(index));
    if (!shard) shards->refuse_key(shard_name(index), "shards are numbered from 0");
    manifest.shards.push_back({static_cast<std::uint64_t>(shard->integer("bytes").value_or(0)),
                               parse_checksums(*shard, "header_xxh3", 1).front()});
  }
  if (parse_checksums(json, "xxh3", 1).front() != checksum_of(manifest)) {
    refuse(origin, "does not match its own checksum");
  }
  return manifest;
}

Manifest read_manifest(const std::filesystem::path& checkpoint) {
  const std::filesystem::path path = checkpoint / manifest_name;
  return parse_manifest(MappedFile(path).bytes(), path);
}

}  // namespace stretto::detail::inline training
