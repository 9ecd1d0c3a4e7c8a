#include "tests/gpu/double/post.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/runtime/wire.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/gpu/double/memory.hpp"

namespace stretto::gpu_double {
namespace {

namespace fs = std::filesystem;

fs::path path_of(const std::string& name) {
  const char* folder = std::getenv(folder_variable);
  if (!folder) reject(fmt::format("{} is not set", folder_variable));
  return fs::path(folder) / name;
}

}  // namespace

std::string unique_name() {
  static int count = 0;
  return fmt::format("{}.{}", getpid(), count++);
}

void publish(const std::string& name, const std::string& contents) {
  const fs::path draft = path_of(name + ".draft");
  if (!(std::ofstream(draft, std::ios::binary) << contents << std::flush)) {
    reject("cannot write " + draft.native());
  }
  fs::rename(draft, path_of(name));
}

std::optional<std::string> look_up(const std::string& name) {
  std::error_code is_missing;
  const std::uintmax_t bytes = fs::file_size(path_of(name), is_missing);
  if (is_missing) return std::nullopt;
  std::string contents(bytes, '\0');
  std::ifstream(path_of(name), std::ios::binary).read(contents.data(), std::ssize(contents));
  return contents;
}

void Post::send(const std::string& peer, const std::vector<Note>& notes) {
  publish(fmt::format("{}-{}-{}", address_, peer, lines_[peer].sent++), wire::encode(notes).bytes);
}

std::vector<Note>& Post::inbox(const std::string& peer) {
  Line& line = lines_[peer];
  if (!line.inbox.empty()) return line.inbox;
  const std::string name = fmt::format("{}-{}-{}", peer, address_, line.received);
  if (auto contents = look_up(name)) {
    line.inbox = wire::decode<std::vector<Note>>({.bytes = std::move(*contents)});
    ++line.received;
    fs::remove(path_of(name));
  }
  return line.inbox;
}

}  // namespace stretto::gpu_double
