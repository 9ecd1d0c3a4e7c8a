// What `stretto-probe` finds out on a host and tells the doctor, as lines of NAME=VALUE. They are
// text because the two may be different builds, which is one of the things to find out.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace stretto::detail::inline apps {

using Facts = std::map<std::string, std::string>;

/// The names of the facts that are not a library's version.
namespace fact {
/// Why `stretto-rank` does not start, in place of the versions that it would give.
constexpr const char* rank_error = "rank error";
constexpr const char* driver = "NVIDIA driver";
constexpr const char* gpus = "GPUs";
constexpr const char* gpu_model = "GPU model";
constexpr const char* shm_free_bytes = "shm free";
/// Absent if there is no limit.
constexpr const char* lockable_bytes = "lockable";
/// NVRTC's version, if it can compile.
constexpr const char* nvrtc = "NVRTC";
constexpr const char* working_folder = "working folder";
constexpr const char* shared_folder = "shared folder";
constexpr const char* interface = "interface";
// These describe the link to the next rank.
constexpr const char* transport = "transport";
constexpr const char* latency = "latency";
constexpr const char* bandwidth = "bandwidth";
constexpr const char* link_error = "link error";
}  // namespace fact

/// Prints them to standard output, and flushes it.
void print_facts(const Facts& facts);
/// Parses the lines that start with `tag`.
Facts read_facts(const std::string& text, std::string_view tag = "");

/// The text's first few hundred bytes, with nothing in them that could end a line or steer a
/// terminal.
std::string one_line(std::string_view text);

}  // namespace stretto::detail::inline apps
