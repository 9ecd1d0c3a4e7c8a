#include "stretto/training/formats/safetensors.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline training {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t most_header_bytes = 100'000'000;

std::optional<std::uint64_t> element_bytes(std::string_view dtype) {
  constexpr auto sizes = std::to_array<std::pair<std::string_view, std::uint64_t>>({{"BOOL", 1},
                                                                                    {"U8", 1},
                                                                                    {"I8", 1},
                                                                                    {"F8_E4M3", 1},
                                                                                    {"F8_E5M2", 1},
                                                                                    {"U16", 2},
                                                                                    {"I16", 2},
                                                                                    {"F16", 2},
                                                                                    {"BF16", 2},
                                                                                    {"U32", 4},
                                                                                    {"I32", 4},
                                                                                    {"F32", 4},
                                                                                    {"U64", 8},
                                                                                    {"I64", 8},
                                                                                    {"F64", 8}});
  for (const auto& [name, bytes] : sizes) {
    if (name == dtype) return bytes;
  }
  return std::nullopt;
}

[[noreturn]] void damaged(const fs::path& path, std::string_view why) {
  refuse(path, fmt::format("damaged safetensors file: {}", why));
}

using Entry = SafetensorsHeader::Entry;

Entry read_entry(const JsonObject& header, const std::string& name) {
  const auto fields = header.object(name);
  if (!fields) header.refuse_key(name, "it must describe a tensor");
  const std::string dtype = fields->string("dtype").value_or("");
  if (!element_bytes(dtype)) fields->refuse_key("dtype", "it must be a dtype such as F32");
  const auto shape = fields->integers("shape");
  if (!shape) fields->refuse_key("shape", "every tensor needs one");
  TensorLayout layout{name, dtype, *shape};
  const auto bytes = tensor_bytes(layout);
  if (!bytes) fields->refuse_key("shape", "no tensor has that shape");
  const auto span = fields->integers("data_offsets").value_or(std::vector<std::int64_t>{});
  if (span.size() != 2 || span[0] < 0 || span[1] < span[0] ||
      std::cmp_not_equal(span[1] - span[0], *bytes)) {
    fields->refuse_key("data_offsets", fmt::format("its dtype and shape take {} bytes", *bytes));
  }
  return {std::move(layout), static_cast<std::uint64_t>(span[0]),
          static_cast<std::uint64_t>(span[1])};
}

void check_coverage(std::vector<Entry>& entries, std::uint64_t data_bytes, const fs::path& path) {
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::tie(entry.begin, entry.end); });
  std::uint64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      damaged(path, fmt::format("{} {}", shown(entry.layout.name),
                                entry.begin < covered ? "overlaps another tensor"
                                                      : "comes after bytes that no tensor owns"));
    }
    covered = entry.end;
  }
  if (covered > data_bytes) {
    damaged(path, fmt::format("it is cut short by {} bytes", covered - data_bytes));
  }
  if (covered < data_bytes) {
    damaged(path, fmt::format("{} bytes follow its last tensor", data_bytes - covered));
  }
}

}  // namespace

std::optional<std::uint64_t> tensor_bytes(const TensorLayout& layout) {
  std::optional<std::uint64_t> bytes = element_bytes(layout.dtype);
  for (const std::int64_t extent : layout.shape) {
    if (!bytes || extent < 0 || __builtin_mul_overflow(*bytes, extent, &*bytes)) return {};
  }
  return bytes;
}

std::uint64_t header_end(std::string_view start, std::uint64_t file_bytes, const fs::path& path) {
  if (start.starts_with("version ") && start.substr(0, 64).find("git-lfs") != start.npos) {
    refuse(path, "is a Git LFS pointer, not the weights; fetch them with `git lfs pull`");
  }
  if (file_bytes < header_length_bytes)
    damaged(path, fmt::format("it has only {} bytes", file_bytes));
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), header_length_bytes);
  if (length > std::min(file_bytes - header_length_bytes, most_header_bytes)) {
    damaged(path, fmt::format("its header claims {} bytes, and the whole file has {}", length,
                              file_bytes));
  }
  return header_length_bytes + length;
}

SafetensorsHeader parse_header(std::string_view bytes, std::uint64_t file_bytes,
                               const fs::path& path) {
  const JsonObject json = JsonObject::parse(bytes.substr(header_length_bytes), path);
  SafetensorsHeader header{.metadata = json.object("__metadata__")};
  for (const std::string& name : json.keys()) {
    if (name != "__metadata__") header.entries.push_back(read_entry(json, name));
  }
  check_coverage(header.entries, file_bytes - bytes.size(), path);
  return header;
}

std::string format_header(const std::vector<TensorLayout>& tensors,
                          const std::map<std::string, std::string>& metadata) {
  // transformers reads "format" to learn which framework's layouts these are.
  Json described{{"format", "pt"}};
  for (const auto& [key, value] : metadata) described[key] = value;
  // Members are appended, because an ordered object searches all its keys on each insertion.
  Json::object_t members;
  members.reserve(tensors.size() + 1);
  members.emplace_back("__metadata__", std::move(described));
  std::uint64_t offset = 0;
  for (const TensorLayout& tensor : tensors) {
    const auto bytes = tensor_bytes(tensor);
    invariant(bytes.has_value(), "a tensor to be written has a dtype and a shape");
    members.emplace_back(tensor.name, Json{{"dtype", tensor.dtype},
                                           {"shape", tensor.shape},
                                           {"data_offsets", {offset, offset + *bytes}}});
    offset += *bytes;
  }
  std::string header = json_compact(std::move(members));
  // Readers that map the file want its tensors aligned.
  header.append((header_length_bytes - header.size() % header_length_bytes) % header_length_bytes,
                ' ');
  const std::uint64_t length = header.size();
  return header.insert(0, reinterpret_cast<const char*>(&length), header_length_bytes);
}

StoredTensors read_safetensors(const fs::path& path) {
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  const std::uint64_t start = header_end(bytes, bytes.size(), path);
  StoredTensors tensors;
  for (const auto& [layout, begin, end] :
       parse_header(bytes.substr(0, start), bytes.size(), path).entries) {
    tensors.emplace(layout.name,
                    StoredTensor{layout, bytes.substr(start + begin, end - begin), file, path});
  }
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, const std::vector<TensorLayout>& tensors)
    : file_(path) {
  file_.write(format_header(tensors));
  for (const TensorLayout& tensor : tensors) sizes_.push_back(*tensor_bytes(tensor));
}

void SafetensorsWriter::append(std::string_view bytes) {
  invariant(appended_ < sizes_.size() && bytes.size() == sizes_[appended_],
            "a tensor has the size that the header gives it");
  file_.write(bytes);
  ++appended_;
}

void SafetensorsWriter::finish() {
  invariant(appended_ == sizes_.size(), "every tensor in the header was written");
  file_.sync();
}

}  // namespace stretto::detail::inline training
