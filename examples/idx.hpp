// Reads MNIST's file format, gzipped or not: 0, 0, 8 (for bytes), the number of dimensions, each
// size in 32 bits big-endian, and then the values.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <fmt/ranges.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>
#include <zlib.h>

/// Returns bytes of the shape [items, item_shape...], from `path` or else from `path`.gz.
inline torch::Tensor read_idx(std::string path, const std::vector<std::int64_t>& item_shape) {
  if (!std::filesystem::exists(path) && std::filesystem::exists(path + ".gz")) path += ".gz";
  auto fault = [&](const std::string& what) {
    return stretto::UsageError(fmt::format("{:?} {}", path, what));
  };
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw fault("cannot be opened: " + std::generic_category().message(errno));

  // It grows as the bytes come, so a damaged header cannot claim all memory.
  auto read = [&](std::size_t least, std::size_t most) {
    std::vector<std::uint8_t> bytes;
    for (std::size_t got = 0; got < most;) {
      bytes.resize(std::min(most, got + (1 << 20)));
      const std::size_t asked = bytes.size();
      got += gzfread(&bytes[got], 1, asked - got, file.get());
      int status = Z_OK;
      gzerror(file.get(), &status);
      if (status != Z_OK || got < std::min(asked, least)) throw fault("is damaged or cut short");
      if (got == asked) continue;
      bytes.resize(got);
      break;
    }
    return bytes;
  };
  auto read_number = [&] {
    std::int64_t number = 0;
    for (const std::uint8_t byte : read(4, 4)) number = (number << 8) | byte;
    return number;
  };

  const std::string wanted = fmt::format("is not an IDX file of bytes in items of {}", item_shape);
  if (read_number() != 0x801 + std::ssize(item_shape)) throw fault(wanted);
  std::vector<std::int64_t> shape{read_number()};
  if (shape[0] == 0) throw fault("holds nothing");
  for (const std::int64_t size : item_shape) {
    if (shape.emplace_back(read_number()) != size) throw fault(wanted);
  }
  // Asking for one byte more takes zlib to the end, where it checks its checksum.
  const std::size_t size = c10::multiply_integers(shape);
  std::vector<std::uint8_t> values = read(size, size + 1);
  if (values.size() > size) throw fault("is longer than its header says");
  return torch::from_blob(values.data(), shape, torch::kByte).clone();
}
