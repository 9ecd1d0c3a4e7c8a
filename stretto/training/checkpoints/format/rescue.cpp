#include "stretto/training/checkpoints/format/rescue.hpp"

#include <random>
#include <ranges>
#include <regex>

#include <fmt/format.h>

#include "stretto/training/checkpoints/format/folder.hpp"

namespace stretto::detail::inline training {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Hosts that share the folder may put the same file there at once, or publish it meanwhile.
void put_whole(const fs::path& parts, const std::string& name, std::string_view bytes) {
  const fs::path draft = draft_path(parts.parent_path(), std::random_device()());
  std::error_code ignored;
  try {
    write_file(draft, bytes);
    if (std::rename(draft.c_str(), (parts / name).c_str()) != 0 && is_taken(parts))
      fail_to("rename", draft);
  } catch (const Error&) {
    fs::remove(draft, ignored);
    throw;
  }
  fs::remove(draft, ignored);
}

void find_digests(const fs::path& folder, RescuedShards& shards) {
  for (int shard = 0; shard < shards.count; ++shard) {
    try {
      shards.digests[shard] =
          shard_digest_of(ShardFile::on_disk(folder / shards.name / shard_name(shard)));
    } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): another host may have it.
    }
  }
}

// Lists them without reading their digests.
std::vector<RescuedShards> rescued_in(const fs::path& folder) {
  const std::regex form(R"(\.step-(\d{1,18})\.of-(\d{1,5})\.[0-9a-f]{16}\.rescued)");
  std::vector<RescuedShards> all;
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder, ignored)) {
    const std::string name = path.filename();
    if (std::smatch match; std::regex_match(name, match, form))
      all.push_back({name, std::stoll(match[1]), std::stoi(match[2])});
  }
  return all;
}

}  // namespace

std::optional<Rescued> rescue_snapshot(const HeldSnapshot& held, bool is_job_over) {
  const fs::path folder = held.folder;
  const auto& [step, count, here] = held.snapshot;
  const auto is_needless = [&folder, step = step] {
    const std::vector<std::int64_t> saved = list_checkpoints(folder);
    return !saved.empty() && saved.front() >= step;
  };
  if (!has_lock_file(folder) || is_needless()) return std::nullopt;
  // Ranks on other hosts may take some seconds to go. A job that goes on must not be kept waiting.
  std::shared_ptr<void> lock = share_folder(folder, is_job_over ? 10s : 0s);
  if (!lock && is_job_over) refuse(folder, "another job is writing there");
  if (!lock || is_needless()) return std::nullopt;
  if (!is_job_over) lock.reset();

  RescuedShards shards{fmt::format(".step-{}.of-{}.{:016x}.rescued", step, count, held.id), step,
                       count};
  const fs::path parts = folder / shards.name;
  create_folder(parts);
  try {
    for (const auto& [shard, memory] : here) {
      if (is_taken(parts) && !is_taken(parts / shard_name(shard)))
        put_whole(parts, shard_name(shard), {memory.as<char>().data(), memory.bytes});
    }
  } catch (const Error&) {
    // No other host will complete these shards, so they would only take up the next save's room.
    if (std::ssize(here) == count) remove_saved_files(parts);
    throw;
  }
  sync_folder(parts);
  sync_folder(folder);
  find_digests(folder, shards);
  if (!lock) lock = share_folder(folder, 0s);
  if (!lock || !shards.is_whole()) return Rescued{parts, false};
  publish_rescued(folder, shards);
  remove_rescued_up_to(folder, step);
  return Rescued{checkpoint_path(folder, step), true};
}

std::vector<RescuedShards> list_rescued(const fs::path& folder) {
  std::vector<RescuedShards> all = rescued_in(folder);
  for (RescuedShards& shards : all) find_digests(folder, shards);
  return all;
}

void publish_rescued(const fs::path& folder, const RescuedShards& whole) {
  const fs::path parts = folder / whole.name;
  if (!is_taken(parts)) return;
  const auto digests = std::views::values(whole.digests);
  put_whole(parts, manifest_name, format_manifest({whole.step, {digests.begin(), digests.end()}}));
  sync_folder(parts);
  const fs::path published = checkpoint_path(folder, whole.step);
  if (std::rename(parts.c_str(), published.c_str()) != 0 && !is_taken(published))
    fail_to("rename", parts);
  sync_folder(folder);
}

void remove_rescued_up_to(const fs::path& folder, std::int64_t step) {
  for (const RescuedShards& shards : rescued_in(folder)) {
    if (shards.step <= step) remove_saved_files(folder / shards.name);
  }
}

}  // namespace stretto::detail::inline training
