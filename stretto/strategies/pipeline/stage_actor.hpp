// Walks a pipeline rank's program. It makes the transfers as they come, and hands each task to the
// user's thread once its input is there. A header that describes the tensors travels ahead of them,
// so their number, types and shapes may vary.
//
// With D data ranks, microbatch k belongs to round k / D on data rank k % D. All data ranks walk
// the program for the same number of rounds. One that has no microbatch in the last round follows
// its peers through it (see ordering/uneven_join.hpp).
//
// Each direction between two ranks is a group of its own, so none queues behind another.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stretto/runtime/actor.hpp"
#include "stretto/strategies/pipeline/timetable.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail::inline strategies {

constexpr std::size_t message_header_bytes = 4096;

/// A list of tensors, as the stage actor sees it.
struct StageMessage {
  Buffer header;
  std::vector<Buffer> contents;
  /// What MakeRoom has made of the contents.
  std::shared_ptr<void> tensors;
};

/// Makes room for what a header describes. It runs on the loop.
using MakeRoom = std::function<StageMessage(const Buffer& header)>;

struct StagePlan {
  std::int64_t rounds = -1;
  TaskOrder order;
  StageProgram program;
};

struct BeginSchedule {
  static constexpr bool local_only = true;
  std::shared_ptr<const StagePlan> plan;
  /// Of all data ranks.
  std::int64_t microbatches = 0;
  MakeRoom make_room;
};

struct Assignment {
  enum class Kind { compute, join, end };

  Kind kind = Kind::end;
  Task task;
  std::optional<StageMessage> input;
};

/// The last assignment is done.
struct NextAssignment {
  static constexpr bool local_only = true;
  using Reply = Assignment;
  /// Its output, and the task that takes it.
  std::optional<std::pair<Task, StageMessage>> output;
};

/// These two are for a pass outside any schedule. `peer` is a pipeline rank.
struct SendTensors {
  static constexpr bool local_only = true;
  using Reply = void;
  Rank peer;
  std::string label;
  StageMessage message;
};

struct ReceiveTensors {
  static constexpr bool local_only = true;
  using Reply = StageMessage;
  Rank peer;
  std::string label;
  MakeRoom make_room;
};

struct StageSetting {
  /// The pipeline's ranks, as ranks of the job.
  std::vector<Rank> members;
  int data_ranks = 1;
  int data_rank = 0;
  /// NCCL needs one order of launches across all groups, so there each call is waited for until it
  /// is on its stream. On the host, groups never wait for each other.
  bool waits = false;
};

class StageActor : public Actor {
 public:
  using Accepts = Messages<BeginSchedule, NextAssignment, SendTensors, ReceiveTensors>;

  StageActor(Collectives& collectives, StageSetting setting)
      : collectives_(collectives), setting_(std::move(setting)) {}

  void handle(BeginSchedule message) { walk_ = {std::move(message)}; }
  Future<Assignment> handle(NextAssignment request);
  Future<> handle(const SendTensors& request);
  Future<StageMessage> handle(ReceiveTensors request);

 private:
  struct Walk {
    BeginSchedule schedule;
    std::size_t position = 0;
    bool is_join_due = false;
    /// By the task that takes them.
    std::map<Task, StageMessage> outbox;
    std::map<Task, Future<StageMessage>> inbox;
    std::deque<Future<>> sending;
  };

  Future<> start_transfer(StageAction action);
  /// Ready once at most `left` sends are under way.
  Future<> drain(std::size_t left);
  Future<std::vector<Buffer>> transfer(Rank from, Rank to, const std::vector<Buffer>& buffers,
                                       const std::string& label);

  Collectives& collectives_;
  const StageSetting setting_;
  Walk walk_;
  // By peer: ready once the contents of the last message have been posted for receiving, so that
  // the next header may be.
  std::map<Rank, Future<>> turns_;
};

}  // namespace stretto::detail::inline strategies
