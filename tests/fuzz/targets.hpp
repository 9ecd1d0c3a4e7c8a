// The parsers that were written here, as fuzz targets. Each may refuse its input with an Error, and
// must do nothing worse.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace stretto::detail {

struct FuzzTarget {
  void (*parse)(std::string_view input);
  /// Inputs that it accepts.
  std::vector<std::string> seeds;
};

const std::map<std::string, FuzzTarget>& fuzz_targets();
FuzzTarget frames_target();

}  // namespace stretto::detail
