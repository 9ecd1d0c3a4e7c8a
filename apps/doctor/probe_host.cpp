#include <fstream>

#include <fmt/format.h>
#include <gnu/libc-version.h>
#include <link.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "apps/doctor/probe.hpp"
#include "apps/doctor/transcript.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/process/children.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/transports/versions.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

// Throws with what the program said, if it fails.
std::string output_of(std::vector<std::string> arguments) {
  const Descriptor null = open_null();
  const Transcript out;
  const Transcript err;
  const pid_t child =
      spawn({std::move(arguments)}, {{null.number(), out.number(), err.number()}, SIGKILL});
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status)) throw Error(fmt::format("it was killed by signal {}", WTERMSIG(status)));
  if (status != 0) throw Error(err.text());
  return out.text();
}

// Only the program that trains can say which LibTorch it gets here, and which NCCL with that.
Facts trainer_versions() try {
  return read_facts(output_of({running_program().replace_filename("stretto-rank"), "--versions"}));
} catch (const Error& error) {
  return {{fact::rank_error, error.what()}};
}

std::string python_version() try {
  const std::string said = output_of({"python3", "--version"});
  return said.substr(said.find(' ') + 1);
} catch (const Error&) {
  return no_version;
}

// libstdc++ has no function that gives its version, but its file is named for it.
std::string libstdcxx_version() {
  std::string version = no_version;
  const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* result) {
    constexpr std::string_view prefix = "libstdc++.so.";
    std::error_code unknown;
    const std::string name = fs::canonical(library->dlpi_name, unknown).filename();
    if (name.starts_with(prefix)) *static_cast<std::string*>(result) = name.substr(prefix.size());
    return 0;
  };
  dl_iterate_phdr(visit, &version);
  return version;
}

// The first line is such as "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue ...".
std::string driver_version() {
  std::ifstream file("/proc/driver/nvidia/version");
  for (std::string word; file >> word;) {
    if (word.find('.') != word.npos && word.find_first_not_of("0123456789.") == word.npos) {
      return word;
    }
  }
  return no_version;
}

std::string gpu_model() {
  std::error_code absent;
  for (const fs::path& gpu : fs::directory_iterator("/proc/driver/nvidia/gpus", absent)) {
    std::ifstream file(gpu / "information");
    std::string label;
    std::string model;
    if (file >> label >> std::ws && label == "Model:" && std::getline(file, model)) return model;
  }
  return "";
}

std::uintmax_t free_bytes_in(const fs::path& folder) {
  std::error_code absent;
  const fs::space_info space = fs::space(folder, absent);
  return absent ? 0 : space.available;
}

std::string look_at(const fs::path& folder, const fs::path& marker = {}) {
  std::error_code error;
  // Listing the folder makes NFS refresh its cache.
  const fs::directory_iterator listing(folder, error);
  if (error) return "missing";
  return marker.empty() || fs::exists(marker, error) ? "yes" : "no";
}

}  // namespace

Facts probe_host(const fs::path& working_folder, const fs::path& marker) {
  Facts facts = own_profile({}, false).versions;
  for (const auto& [name, version] : trainer_versions()) facts[name] = version;
  facts.insert({{fact::driver, driver_version()},
                {"glibc", gnu_get_libc_version()},
                {"libstdc++", libstdcxx_version()},
                {"Python", python_version()},
                {fact::gpus, std::to_string(visible_gpus())},
                {fact::gpu_model, gpu_model()},
                {fact::shm_free_bytes, std::to_string(free_bytes_in("/dev/shm"))},
                {fact::working_folder, look_at(working_folder)}});
  if (rlimit locked{};
      getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY) {
    facts[fact::lockable_bytes] = std::to_string(locked.rlim_cur);
  }
  if (!marker.empty()) facts[fact::shared_folder] = look_at(marker.parent_path(), marker);
  return facts;
}

}  // namespace stretto::detail::inline apps
