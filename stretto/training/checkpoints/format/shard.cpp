#include "stretto/training/checkpoints/format/shard.hpp"

#include <charconv>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline training {
namespace {

constexpr const char* metadata_key = "stretto";
constexpr std::size_t checksum_digits = 16;

std::size_t count_blocks(const StoredPiece& piece) {
  return (piece.bytes() + checksum_block_bytes - 1) / checksum_block_bytes;
}

std::string header_of(const ShardFile& file) {
  const std::string start = file.read(0, std::min<std::uint64_t>(file.bytes, 64));
  return file.read(0, header_end(start, file.bytes, file.name));
}

bool lies_within(const Slice& slice, std::int64_t elements) {
  const auto& [offset, run, stride, first, count] = slice;
  return offset >= 0 && run >= 1 && stride >= run && offset <= stride - run && first >= 0 &&
         stride <= std::max<std::int64_t>(elements, 1) && elements % stride == 0 &&
         first <= (elements / stride * run) - count;
}

StoredPiece read_piece(const JsonObject& pieces, const TensorLayout& stored) {
  const auto fields = pieces.object(stored.name);
  if (!fields || stored.shape.size() != 1)
    pieces.refuse_key(stored.name, "every tensor must be a described piece");
  const auto shape = fields->integers("shape");
  StoredPiece piece{
      .whole = {stored.name, stored.dtype, shape.value_or(std::vector<std::int64_t>{-1})}};
  const auto bytes = tensor_bytes(piece.whole);
  if (!bytes || *bytes >> 60 != 0) fields->refuse_key("shape", "no tensor has that shape");
  const auto numbers = fields->integers("slice").value_or(std::vector<std::int64_t>{});
  if (numbers.size() == 4)
    piece.slice = {numbers[0], numbers[1], numbers[2], numbers[3], stored.shape[0]};
  if (numbers.size() != 4 ||
      !lies_within(piece.slice, static_cast<std::int64_t>(*bytes / piece.element_bytes()))) {
    fields->refuse_key("slice", "it must lie within the tensor");
  }
  piece.checksums = parse_checksums(*fields, "xxh3", count_blocks(piece));
  return piece;
}

}  // namespace

std::string format_checksums(const std::vector<std::uint64_t>& checksums) {
  return fmt::format("{:016x}", fmt::join(checksums, ""));
}

std::vector<std::uint64_t> parse_checksums(const JsonObject& object, const std::string& key,
                                           std::size_t count) {
  const std::string text = object.string(key).value_or("");
  std::vector<std::uint64_t> checksums(text.size() / checksum_digits);
  for (std::size_t index = 0; index < checksums.size(); ++index) {
    const char* digits = &text[index * checksum_digits];
    std::from_chars(digits, digits + checksum_digits, checksums[index], 16);
  }
  if (checksums.size() != count || format_checksums(checksums) != text) {
    object.refuse_key(key,
                      fmt::format("it must be {} hexadecimal digits", count * checksum_digits));
  }
  return checksums;
}

void check_version(const JsonObject& object) {
  if (object.integer("version") == checkpoint_version) return;
  object.refuse_key("version",
                    fmt::format("this release of Stretto reads version {}", checkpoint_version));
}

ShardFile ShardFile::on_disk(const std::filesystem::path& path) {
  const ReadFile file(path);
  return {path, file.size(), std::bind_front(&ReadFile::read, file)};
}

ShardDigest shard_digest_of(const ShardFile& file) {
  return {file.bytes, hash_bytes(header_of(file))};
}

void check_digest(const ShardFile& file, const ShardDigest& digest) {
  if (file.bytes != digest.bytes) {
    refuse(file.name,
           fmt::format("has {} bytes, and the manifest says {}", file.bytes, digest.bytes));
  }
  if (shard_digest_of(file) != digest) {
    refuse(file.name, "its header does not match the manifest's checksum");
  }
}

ShardIndex read_shard_index(const ShardFile& file) {
  const std::string bytes = header_of(file);
  const SafetensorsHeader header = parse_header(bytes, file.bytes, file.name);
  const auto text = header.metadata ? header.metadata->string(metadata_key) : std::nullopt;
  if (!text) refuse(file.name, "is safetensors, but no shard of a checkpoint");
  const JsonObject description = JsonObject::parse(*text, file.name);
  check_version(description);
  const auto pieces = description.object("pieces");
  if (!pieces) description.refuse_key("pieces", "every shard has them");

  ShardIndex index{file.name};
  for (const auto& [layout, begin, end] : header.entries) {
    index.pieces.emplace_back(read_piece(*pieces, layout)).offset_bytes = bytes.size() + begin;
  }
  return index;
}

ShardWriter::ShardWriter(std::vector<StoredPiece> pieces) : pieces_(std::move(pieces)) {
  for (StoredPiece& piece : pieces_) piece.checksums.resize(count_blocks(piece));
  // Checksums have a fixed width, so the header's length is known before they are.
  bytes_ = header().size();
  for (StoredPiece& piece : pieces_)
    piece.offset_bytes = std::exchange(bytes_, bytes_ + piece.bytes());
}

std::string ShardWriter::header() const {
  std::vector<TensorLayout> layouts;
  Json::object_t places;
  places.reserve(pieces_.size());
  for (const auto& [whole, slice, offset_bytes, checksums] : pieces_) {
    layouts.push_back({whole.name, whole.dtype, {slice.count}});
    places.emplace_back(whole.name,
                        Json{{"shape", whole.shape},
                             {"slice", {slice.offset, slice.run, slice.stride, slice.first}},
                             {"xxh3", format_checksums(checksums)}});
  }
  const Json description{{"version", checkpoint_version}, {"pieces", std::move(places)}};
  return format_header(layouts, {{metadata_key, json_compact(description)}});
}

ShardDigest ShardWriter::write(const Source& source, const Sink& sink) {
  for (std::size_t index = 0; index < pieces_.size(); ++index) {
    StoredPiece& piece = pieces_[index];
    for (std::size_t block = 0; block < piece.checksums.size(); ++block) {
      const std::uint64_t offset = block * checksum_block_bytes;
      const std::string_view bytes =
          source(index, offset, std::min(checksum_block_bytes, piece.bytes() - offset));
      piece.checksums[block] = hash_bytes(bytes);
      sink(piece.offset_bytes + offset, bytes);
    }
  }
  const std::string bytes = header();
  sink(0, bytes);
  return {bytes_, hash_bytes(bytes)};
}

}  // namespace stretto::detail::inline training
