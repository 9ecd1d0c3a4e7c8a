// A folder for TensorBoard, with a folder inside for each curve of grouped scalars. Every start
// adds a file to each and changes no other, so a TensorBoard that is running follows a recovery.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline training {

class EventFolder {
 public:
  /// Each holds a file open.
  static constexpr std::size_t most_curves = 256;

  /// What the folder has from `first_step` on no longer counts. Throws a UsageError.
  EventFolder(std::filesystem::path folder, std::int64_t first_step);

  // After a write has failed, these warn once and do nothing: curves are not worth a job.

  void add(std::string_view records);
  /// Throws a UsageError for a name that no folder can have.
  void add_to_curve(const std::string& curve, std::string_view records);

  /// Every scalar that counts, from all starts.
  std::string scalars_json() const;

 private:
  const NewFile& file_of(const std::string& curve);
  void write(const std::string& curve, std::string_view records);
  void give_up(const Error& error);

  std::filesystem::path folder_;
  std::int64_t first_step_;
  /// The folder's own has the empty name.
  std::map<std::string, NewFile> files_;
  bool has_failed_ = false;
};

}  // namespace stretto::detail::inline training
