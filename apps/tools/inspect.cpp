// `stretto inspect`: what a checkpoint holds, and whether all of it is sound.
#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

#include "apps/cli/commands.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/training/checkpoints/format/stored_checkpoint.hpp"

namespace stretto::detail::inline apps {
namespace {

int inspect(const std::string& place) {
  const StoredCheckpoint checkpoint(place);
  const auto& [step, shards] = checkpoint.manifest();
  std::uint64_t bytes = 0;
  for (const ShardDigest& shard : shards) bytes += shard.bytes;
  fmt::print("{}: step {}, format version {}, {} bytes in {} shard{}\n",
             shown(checkpoint.path().native()), step, checkpoint_version, fmt::group_digits(bytes),
             shards.size(), shards.size() == 1 ? "" : "s");
  bool is_sound = true;
  for (const TensorLayout& tensor : checkpoint.contents().tensors()) {
    fmt::print("  {:<5} {:<16} {}\n", tensor.dtype, fmt::format("{}", tensor.shape),
               shown(tensor.name));
    try {
      checkpoint.read(tensor, [](std::uint64_t /*offset*/, std::string_view /*bytes*/) {});
    } catch (const UsageError& damage) {
      fmt::print(stderr, "stretto: {}\n", damage.what());
      is_sound = false;
    }
  }
  if (is_sound) fmt::print("every checksum matches\n");
  return is_sound ? 0 : 2;
}

}  // namespace

Action define_inspect(CLI::App& command) {
  auto place = std::make_shared<std::string>();
  command.add_option("CHECKPOINT", *place, "A checkpoint, or a run's folder for its newest")
      ->required()
      ->type_name("");
  command.footer(
      "The status is 2 if anything is damaged or missing.\n"
      "Example: stretto inspect run");
  return [place] { return inspect(*place); };
}

}  // namespace stretto::detail::inline apps
