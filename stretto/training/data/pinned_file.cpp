#include "stretto/training/data/pinned_file.hpp"

#include <algorithm>
#include <system_error>

#include <fmt/format.h>
#include <sys/stat.h>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/support/hash.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline training {
namespace {

namespace fs = std::filesystem;

/// Reading all of a huge corpus would hold up the start. So the fingerprints cover this many bytes
/// in all, divided among the files by their sizes.
constexpr double probed_bytes_in_all = 64 << 20;
constexpr std::uint64_t least_probed_bytes = 16 << 10;

// Checkpoints store these fingerprints, so any change to this function's result breaks resuming.
std::uint64_t fingerprint_of(const PinnedFile& pinned) {
  constexpr std::uint64_t hashed_at_once = 1 << 20;
  const ReadFile file(pinned.path);
  const std::uint64_t pieces = pinned.probed_bytes == pinned.bytes
                                   ? 1
                                   : std::clamp<std::uint64_t>(pinned.probed_bytes >> 13, 2, 16);
  const std::uint64_t each = pinned.probed_bytes / pieces;
  std::uint64_t hash = 0;
  for (std::uint64_t piece = 0; piece < pieces; ++piece) {
    const std::uint64_t last = pinned.bytes - each;
    const std::uint64_t start = piece + 1 == pieces ? last : last / (pieces - 1) * piece;
    for (std::uint64_t done = 0; done < each; done += hashed_at_once) {
      hash = hash_of(hash, hash_bytes(file.read(pinned.offset_bytes + start + done,
                                                std::min(hashed_at_once, each - done))));
    }
  }
  return hash;
}

JsonlIndex::Read bytes_of(const PinnedFile& pinned) {
  return [file = ReadFile(pinned.path), start = pinned.offset_bytes](
             std::uint64_t offset, std::size_t count) { return file.read(start + offset, count); };
}

PinnedFile without_fingerprint(const Tokens& tokens) {
  PinnedFile file{.path = tokens.origin,
                  .offset_bytes = tokens.offset_bytes,
                  .bytes = tokens.values.bytes.size(),
                  .element_bytes = tokens.values.element_bytes,
                  .is_signed = tokens.values.is_signed,
                  .big_endian = tokens.values.big_endian,
                  .are_bytes = tokens.are_bytes,
                  .is_jsonl = tokens.is_jsonl,
                  .tokens = tokens.values.size()};
  if (file.is_jsonl) file.tokens = JsonlIndex(bytes_of(file), file.bytes, file.path).text_bytes();
  return file;
}

}  // namespace

std::vector<PinnedFile> pin_files(const std::vector<fs::path>& paths, DataFormat format,
                                  std::vector<std::string>& remarks) {
  std::vector<PinnedFile> files;
  double total = 1;
  bool has_remarked = false;
  for (const fs::path& path : paths) {
    const Tokens tokens = open_tokens(path, format);
    if (!files.empty() && tokens.are_bytes != files.front().are_bytes) {
      refuse(path, fmt::format("holds {}, and {} holds {}; one model cannot take both",
                               tokens.are_bytes ? "bytes" : "tokens", shown(files.front().path),
                               tokens.are_bytes ? "tokens" : "bytes"));
    }
    if (tokens.has_crlf && !std::exchange(has_remarked, true)) {
      remarks.push_back(
          fmt::format("{} has CRLF line ends, and each CR is a token; convert it to LF, or pass "
                      "--data-format text if that is meant",
                      shown(path.native())));
    }
    total += static_cast<double>(files.emplace_back(without_fingerprint(tokens)).bytes);
  }
  for (PinnedFile& file : files) {
    const double share = static_cast<double>(file.bytes) * (probed_bytes_in_all / total);
    file.probed_bytes =
        std::min(file.bytes, std::max(static_cast<std::uint64_t>(share), least_probed_bytes));
    file.fingerprint = fingerprint_of(file);
  }
  return files;
}

PinnedReader::PinnedReader(std::string name, std::string text)
    : file_{.path = std::move(name),
            .bytes = text.size(),
            .are_bytes = true,
            .tokens = std::ssize(text)},
      text_(std::move(text)) {}

void PinnedReader::verify() {
  if (text_) return;
  struct stat status{};
  if (::stat(file_.path.c_str(), &status) != 0)
    refuse(file_.path, std::generic_category().message(errno));
  const std::array<std::int64_t, 6> stamp{static_cast<std::int64_t>(status.st_ino),
                                          status.st_size,
                                          status.st_mtim.tv_sec,
                                          status.st_mtim.tv_nsec,
                                          status.st_ctim.tv_sec,
                                          status.st_ctim.tv_nsec};
  if (stamp == verified_) return;
  const bool has_grown = verified_ && stamp[0] == (*verified_)[0] && stamp[1] > (*verified_)[1];
  const auto began = std::chrono::steady_clock::now();
  if (has_grown && began < next_check_) return;
  const std::uint64_t end = file_.offset_bytes + file_.bytes;
  if (std::cmp_less(status.st_size, end)) {
    refuse(file_.path, fmt::format("has changed: it has {} bytes, and the run began with {}",
                                   status.st_size, end));
  }
  if (fingerprint_of(file_) != file_.fingerprint)
    refuse(file_.path, "has changed: its bytes are not those that the run began with");
  verified_ = stamp;
  // Even for a file that never stops growing, the checks take at most a twentieth of the time.
  next_check_ = began + ((std::chrono::steady_clock::now() - began) * (has_grown ? 20 : 0));
}

// The second check finds a write that fell between the first and the read.
std::string PinnedReader::read(std::int64_t first, std::int64_t count) {
  verify();
  std::string bytes = read_unchecked(first, count);
  verify();
  return bytes;
}

std::string PinnedReader::read_unchecked(std::int64_t first, std::int64_t count) {
  if (text_) return text_->substr(first, count);
  const JsonlIndex::Read read = bytes_of(file_);
  if (!file_.is_jsonl) return read(first * file_.element_bytes, count * file_.element_bytes);
  if (!index_) index_.emplace(read, file_.bytes, file_.path);
  return index_->text(read, first, count);
}

}  // namespace stretto::detail::inline training
