// The actor by which a fault that one rank has fired reaches the agent of its host.
#pragma once

#include <functional>

#include "stretto/actors/faults/messages.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

class FaultRelay : public Actor {
 public:
  using Accepts = Messages<control::CutLink, control::LoseHost>;

  FaultRelay(std::function<void()> cut, std::function<void()> die)
      : cut_(std::move(cut)), die_(std::move(die)) {}

  void handle(control::CutLink /*order*/) { cut_(); }
  void handle(control::LoseHost /*order*/) { die_(); }

 private:
  std::function<void()> cut_;
  std::function<void()> die_;
};

}  // namespace stretto::detail::inline actors
