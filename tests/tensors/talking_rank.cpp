// Rank 1 of a job whose rank 0 is Python's: see tests/python/plug_in/cases.py.
#include <iostream>
#include <numeric>

#include <ATen/ATen.h>

#include "stretto/tensors/world.hpp"

namespace {

struct Add {
  static constexpr const char* method = "add";
  at::Tensor values;
  std::vector<double> more;
  using Reply = double;
};

struct Scale {
  static constexpr const char* method = "scale";
  at::Tensor values;
  int factor = 1;
  std::optional<std::string> label;
  using Reply = std::map<std::string, at::Tensor>;
};

class Total : public stretto::Actor {
 public:
  using Accepts = stretto::Messages<Add>;
  double handle(const Add& add) {
    return total_ +=
           std::accumulate(add.more.begin(), add.more.end(), add.values.sum().item<double>());
  }

 private:
  double total_ = 0;
};

void talk(stretto::World& world) {
  constexpr auto timeout = std::chrono::minutes(2);
  world.actors().spawn<Total>("total");
  const auto scaler = world.actors().find<stretto::Messages<Scale>>(0, "scaler");
  const at::Tensor scaled = scaler.request(Scale{at::ones({2}), 3, "x"}, timeout).get().at("x");
  try {
    scaler.request(Scale{at::ones({2})}, timeout).get();
  } catch (const stretto::Refusal& refusal) {
    const bool has_traceback = std::string_view(refusal.what()).ends_with("ValueError: no label");
    if (has_traceback && scaled.equal(at::full({2}, 3.0F))) std::cout << "C++ is content\n";
  }
}

}  // namespace

int main() { return stretto::run(talk); }
