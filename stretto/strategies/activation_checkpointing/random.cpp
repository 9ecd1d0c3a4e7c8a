#include "stretto/strategies/activation_checkpointing/random.hpp"

#include <mutex>

#include <ATen/Context.h>

namespace stretto::detail::inline strategies {

RandomState::RandomState(at::Device device) {
  std::vector<at::Device> devices{at::kCPU};
  if (!device.is_cpu()) devices.push_back(device);
  for (const at::Device each : devices) {
    at::Generator generator = at::globalContext().defaultGenerator(each);
    const std::scoped_lock lock(generator.mutex());
    states_.emplace_back(generator, generator.get_state());
  }
}

void RandomState::restore() const {
  for (auto [generator, state] : states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

void RandomState::reseed(std::uint64_t key) const {
  for (auto [generator, state] : states_) {
    const std::scoped_lock lock(generator.mutex());
    // The CPU's generator reads only the low half.
    generator.set_current_seed(key ^ (key >> 32));
  }
}

}  // namespace stretto::detail::inline strategies
