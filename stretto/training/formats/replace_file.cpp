#include "stretto/training/formats/replace_file.hpp"

#include "stretto/runtime/error.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail {

void replace_file(const std::filesystem::path& path, std::string_view bytes) {
  namespace fs = std::filesystem;
  fs::path staging;
  try {
    const fs::path target = fs::weakly_canonical(fs::absolute(path));
    if (is_taken(target) && !fs::is_regular_file(target)) refuse(path, "is not a regular file");
    fs::create_directories(target.parent_path());
    staging = target.parent_path() / ("." + target.filename().native() + ".partial");
    fs::remove(staging);
    write_file(staging, bytes);
    fs::rename(staging, target);
  } catch (const fs::filesystem_error& error) {
    refuse(path, "cannot be written: " + error.code().message());
  } catch (const Error& error) {
    std::error_code ignored;
    fs::remove(staging, ignored);
    throw UsageError(error.what());
  }
}

}  // namespace stretto::detail
