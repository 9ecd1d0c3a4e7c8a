// Moves a pipeline rank's activations and gradients while the user's thread computes. A header that
// describes the tensors travels ahead of them, so their number, types and shapes may vary.
//
// Each direction between two ranks is a group of its own, so none queues behind another.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "stretto/runtime/actor.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail::inline strategies {

constexpr std::size_t message_header_bytes = 4096;

struct SendTensors {
  static constexpr bool local_only = true;
  using Reply = void;
  Rank peer;
  std::string label;
  Buffer header;
  std::vector<Buffer> contents;
};

struct ReceiveTensors {
  static constexpr bool local_only = true;
  using Reply = std::vector<Buffer>;
  Rank peer;
  std::string label;
  /// Makes room for what a header describes. It runs on the loop's thread.
  std::function<std::vector<Buffer>(const Buffer& header)> allocate;
};

class StageActor : public Actor {
 public:
  using Accepts = Messages<SendTensors, ReceiveTensors>;

  explicit StageActor(Collectives& collectives) : collectives_(collectives) {}

  Future<> handle(SendTensors message);
  Future<std::vector<Buffer>> handle(ReceiveTensors message);

 private:
  Future<std::vector<Buffer>> transfer(Rank from, Rank to, const std::vector<Buffer>& buffers,
                                       const std::string& label);

  Collectives& collectives_;
  // By peer: ready once the contents of the last message have been posted for receiving, so that
  // the next header may be.
  std::map<Rank, Future<>> turns_;
};

}  // namespace stretto::detail::inline strategies
