// A process's transport to the coordinator, which a fault can cut. Nothing then passes either way,
// not even the news that the other end has closed, and the connection stays open. The process gives
// up after the link timeout, as it does when a cable is pulled.
#pragma once

#include <memory>

#include <fmt/format.h>

#include "stretto/actors/protocol.hpp"
#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/transport.hpp"

namespace stretto::detail::inline actors {

class CuttableLink final : public Transport {
 public:
  CuttableLink(Loop& loop, std::unique_ptr<Transport> inner, Duration link_timeout)
      : loop_(loop), inner_(std::move(inner)), link_timeout_(link_timeout) {}

  void attach(Receiver* receiver) override {
    receiver_ = receiver;
    if (!cut_) inner_->attach(receiver);
  }
  void post(Rank to, Packet packet) override {
    if (!cut_) inner_->post(to, std::move(packet));
  }
  Future<> flush() override { return inner_->flush(); }

  void cut() {
    if (cut_) return;
    inner_->attach(nullptr);
    cut_ = loop_.call_at(later(loop_.now(), link_timeout_), [this] {
      if (receiver_ == nullptr) return;
      receiver_->lose(control::coordinator_node,
                      fmt::format("no answer in {:g} s", to_seconds(link_timeout_)));
    });
  }

 private:
  Loop& loop_;
  std::unique_ptr<Transport> inner_;
  Duration link_timeout_;
  Receiver* receiver_ = nullptr;
  std::optional<Timer> cut_;
};

}  // namespace stretto::detail::inline actors
