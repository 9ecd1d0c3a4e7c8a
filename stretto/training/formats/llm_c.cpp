#include "stretto/training/formats/llm_c.hpp"

#include <array>

#include <fmt/format.h>

#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline training {
namespace {

constexpr std::size_t header_bytes = 1024;

struct Kind {
  std::int64_t magic;
  std::int64_t version;
  std::size_t token_bytes;
};

/// For the vocabularies of GPT-2 and of Llama 3.
constexpr std::array kinds{Kind{20240520, 1, 2}, Kind{20240801, 7, 4}};

const Kind* kind_of(std::string_view file) {
  const IntegerArray header{file, 4};
  for (const Kind& kind : kinds) {
    if (header.size() > 0 && header[0] == kind.magic) return &kind;
  }
  return nullptr;
}

}  // namespace

bool is_llm_c(std::string_view file) { return kind_of(file) != nullptr; }

IntegerArray parse_llm_c(std::string_view file, const std::filesystem::path& origin) {
  const Kind* kind = kind_of(file);
  if (kind == nullptr) refuse(origin, "does not start with the header of llm.c's token files");
  if (file.size() < header_bytes) refuse(origin, "damaged llm.c file: it ends inside its header");
  const IntegerArray header{file, 4};
  if (header[1] != kind->version) {
    refuse(origin, fmt::format("unknown version {} of llm.c's token files", header[1]));
  }
  file.remove_prefix(header_bytes);
  if (file.size() != static_cast<std::size_t>(header[2]) * kind->token_bytes) {
    refuse(origin, fmt::format("damaged llm.c file: {} bytes of data for {} tokens of {} bytes",
                               file.size(), header[2], kind->token_bytes));
  }
  return {file, kind->token_bytes};
}

}  // namespace stretto::detail::inline training
