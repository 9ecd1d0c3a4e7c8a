// The doctor's table. Hosts on which a check finds the same share a row, so it stays short on a
// large cluster, and the odd one out stands alone.
#pragma once

#include <string>
#include <vector>

namespace stretto::detail::inline apps {

/// A fault stops a job or breaks it. A warning may not.
enum class Health { ok, warning, fault };

struct Finding {
  std::string found;
  Health health = Health::ok;
  std::string remedy;

  bool operator==(const Finding&) const = default;
};

class FindingTable {
 public:
  explicit FindingTable(std::size_t hosts) : hosts_(hosts) {}

  /// Checks appear in the order of their first finding.
  void add(const std::string& check, const std::string& host, Finding finding);

  int count(Health health) const;
  std::string text() const;

 private:
  struct Row {
    std::string check;
    Finding finding;
    std::vector<std::string> hosts;
  };

  std::size_t hosts_;
  std::vector<Row> rows_;
};

}  // namespace stretto::detail::inline apps
