#include "tests/fuzz/targets.hpp"

#include "stretto/launch/hosts/hostfile.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/training/checkpoints/format/contents.hpp"
#include "stretto/training/checkpoints/format/manifest.hpp"
#include "stretto/training/formats/npy.hpp"

namespace stretto::detail {
namespace {

using namespace std::string_literals;

void manifest(std::string_view input) {
  const std::string text = format_manifest(parse_manifest(input, "input"));
  invariant(format_manifest(parse_manifest(text, "output")) == text, "a manifest reads back");
}

void safetensors(std::string_view input) {
  const std::string_view header = input.substr(0, header_end(input, input.size(), "input"));
  for (const auto& entry : parse_header(header, input.size(), "input").entries) {
    invariant(entry.end <= input.size() - header.size(), "a tensor lies within its file");
  }
}

void shard(std::string_view input) {
  const ShardFile file{"input", input.size(), [input](std::uint64_t offset, std::size_t count) {
                         invariant(offset + count <= input.size(), "a read lies within its file");
                         return std::string(input.substr(offset, count));
                       }};
  const Contents contents({read_shard_index(file)});
  for (const TensorLayout& tensor : contents.tensors()) {
    const Slice whole = Slice::whole(count_elements(tensor));
    for (const StoredBlock& block : contents.blocks_of(tensor.name, whole)) {
      contents.unpack(tensor.name, block, file.read(block.offset_bytes, block.bytes), whole,
                      [&](std::uint64_t offset, std::string_view bytes) {
                        invariant(offset + bytes.size() <= tensor_bytes(tensor),
                                  "a piece lies within its tensor");
                      });
    }
  }
}

std::string some_shard() {
  ShardWriter writer({{{"a", "F32", {2, 3}}, {0, 3, 3, 0, 6}}, {{"b", "U8", {}}, Slice::whole(1)}});
  const std::string values(24, 'x');
  std::string file(writer.bytes(), '\0');
  writer.write(
      [&](auto, auto, std::size_t count) { return std::string_view(values).substr(0, count); },
      [&](std::uint64_t offset, std::string_view bytes) {
        bytes.copy(&file[offset], bytes.size());
      });
  return file;
}

void hostfile(std::string_view input) {
  const std::vector<Host> hosts = parse_hostfile(input, "input");
  invariant(!hosts.empty() && hosts.size() <= max_hosts, "hosts are within the limit");
  for (const Host& host : hosts)
    invariant(host.ranks > 0 && !host.name.starts_with('-'), "a host is usable");
}

void npy(std::string_view input) {
  const IntegerArray array = parse_npy(input, "input");
  if (array.size() > 0) static_cast<void>(array[array.size() - 1]);
}

}  // namespace

const std::map<std::string, FuzzTarget>& fuzz_targets() {
  static const std::map<std::string, FuzzTarget> all{
      {"frames", frames_target()},
      {"hostfile",
       {hostfile,
        {"a slots=4 max_slots=8\r\nada@b port=22 # c\n", "gpu[01-04,07]-[1-2]:2\n[::1]:4\n"}}},
      {"manifest", {manifest, {format_manifest({.step = 7, .shards = {{100, 1}, {200, 2}}})}}},
      {"npy",
       {npy,
        {"\x93NUMPY\x01\x00\x38\x00{'descr': '<u2', 'fortran_order': False, 'shape': (2,)}\n1234"s}}},
      {"safetensors", {safetensors, {some_shard()}}},
      {"shard", {shard, {some_shard()}}},
  };
  return all;
}

}  // namespace stretto::detail
