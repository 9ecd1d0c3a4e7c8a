// What every rank of an engine throws once they have found that one of them computes wrongly.
#pragma once

#include <string>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline actors {

class WrongResultError : public Error {
 public:
  /// `culprit` is a rank of the job, and `finding` completes "rank 2 ...".
  WrongResultError(Rank culprit, const std::string& finding)
      : Error("rank " + std::to_string(culprit) + " " + finding),
        culprit(culprit),
        finding(finding) {}

  Rank culprit;
  std::string finding;
};

}  // namespace stretto::detail::inline actors
