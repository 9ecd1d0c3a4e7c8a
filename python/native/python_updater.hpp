// Has torch.optim optimizers make an engine's updates.
#pragma once

#include <set>

#include "stretto/strategies/ordering/sharded_model.hpp"

namespace stretto::python {

/// The flats of these parameters, in order.
std::set<detail::Index> flats_of(const detail::ParameterTable& table,
                                 const std::vector<detail::Index>& parameters);

class PythonUpdater final : public detail::Updater {
 public:
  struct Calls {
    /// Takes an optimizer's number, and returns the parameters that it may have changed.
    std::function<std::vector<detail::Index>(std::size_t)> step;
    std::function<std::vector<detail::Index>(std::size_t)> left_to_others;
    std::function<void(detail::Index, const std::string&, at::ScalarType, bool)> expect_state;
    std::function<detail::NamedTensors(detail::Index)> state_of;
    std::function<std::int64_t(detail::Index)> steps_of;
    std::function<void(detail::Index, std::int64_t)> set_steps;
  };

  PythonUpdater(const detail::ParameterTable& table, Calls calls)
      : table_(table), calls_(std::move(calls)) {}

  void update(const detail::Update& update) override;
  std::vector<detail::Index> left_to_others(std::size_t optimizer) const override {
    return calls_.left_to_others(optimizer);
  }
  void expect_state(detail::Index parameter, const std::string& role, at::ScalarType type,
                    bool is_sliced) override {
    calls_.expect_state(parameter, role, type, is_sliced);
  }
  detail::NamedTensors state_of(detail::Index parameter) override;
  std::int64_t steps_of(detail::Index parameter) const override;
  void set_steps(detail::Index parameter, std::int64_t steps) override;

 private:
  const detail::ParameterTable& table_;
  const Calls calls_;
};

}  // namespace stretto::python
