// A file in memory that takes a child's output. Unlike a pipe, it needs no reader meanwhile.
#pragma once

#include <string>

#include <sys/mman.h>
#include <unistd.h>

#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline apps {

class Transcript {
 public:
  int number() const { return file_.number(); }

  /// Call it once the child has ended.
  std::string text() const {
    constexpr std::size_t max_bytes = std::size_t{4} << 20;
    const auto written = static_cast<std::size_t>(lseek(number(), 0, SEEK_END));
    lseek(number(), 0, SEEK_SET);
    return read_up_to(number(), std::min(written, max_bytes));
  }

 private:
  Descriptor file_{memfd_create("stretto-doctor", MFD_CLOEXEC), "keep a program's output"};
};

}  // namespace stretto::detail::inline apps
