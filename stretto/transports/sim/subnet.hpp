// Shows a range of the simulator's nodes as a network of their own, numbered from 0.
#pragma once

#include "stretto/runtime/transport.hpp"

namespace stretto::detail::inline transports {

class Subnet final : public Fabric, Transport::Receiver {
 public:
  Subnet(Fabric& all, Rank first, int size) : all_(all), first_(first), size_(size) {}

  void attach(Transport::Receiver* receiver) override {
    receiver_ = receiver;
    all_.attach(receiver ? this : nullptr);
  }
  void post(Rank to, Packet packet) override { all_.post(first_ + to, std::move(packet)); }
  Future<> flush() override { return all_.flush(); }
  Future<> send(Rank to, Tag tag, Buffer buffer) override {
    return all_.send(first_ + to, tag, std::move(buffer));
  }
  Future<> receive(Rank from, Tag tag, Buffer buffer) override {
    return all_.receive(first_ + from, tag, std::move(buffer));
  }

 private:
  void receive(Rank from, Packet packet) override {
    receiver_->receive(from - first_, std::move(packet));
  }
  void lose(Rank peer, const std::string& reason) override {
    if (peer >= first_ && peer < first_ + size_) receiver_->lose(peer - first_, reason);
  }

  Fabric& all_;
  Rank first_;
  int size_;
  Transport::Receiver* receiver_ = nullptr;
};

}  // namespace stretto::detail::inline transports
