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
  auto read = [&](std::size_t size) {
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < size) {
      const int piece = static_cast<int>(std::min<std::size_t>(size - bytes.size(), 1 << 20));
      bytes.resize(bytes.size() + piece);
      if (gzread(file.get(), &*(bytes.end() - piece), piece) != piece) {
        throw fault("is damaged or cut short");
      }
    }
    return bytes;
  };
  auto read_number = [&] {
    std::int64_t number = 0;
    for (const std::uint8_t byte : read(4)) number = (number << 8) | byte;
    return number;
  };

  const std::string wanted = fmt::format("is not an IDX file of bytes in items of {}", item_shape);
  if (read_number() != 0x801 + std::ssize(item_shape)) throw fault(wanted);
  std::vector<std::int64_t> shape{read_number()};
  if (shape[0] == 0) throw fault("holds nothing");
  for (const std::int64_t size : item_shape) {
    if (shape.emplace_back(read_number()) != size) throw fault(wanted);
  }
  std::vector<std::uint8_t> values = read(c10::multiply_integers(shape));

  // zlib checks its checksum only on reading to the end, and tries that again once cleared.
  gzclearerr(file.get());
  if (gzgetc(file.get()) != -1) throw fault("is longer than its header says");
  int status = Z_OK;
  gzerror(file.get(), &status);
  if (status != Z_OK) throw fault("is damaged or cut short");
  return torch::from_blob(values.data(), shape, torch::kByte).clone();
}
