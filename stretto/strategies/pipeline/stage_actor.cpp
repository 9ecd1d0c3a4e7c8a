#include "stretto/strategies/pipeline/stage_actor.hpp"

namespace stretto::detail::inline strategies {

Future<std::vector<Buffer>> StageActor::transfer(Rank from, Rank to,
                                                 const std::vector<Buffer>& buffers,
                                                 const std::string& label) {
  if (buffers.empty()) return make_ready_future(buffers);
  const bool sends = from == address().rank;
  std::vector<Transfer> outgoing;
  std::vector<Transfer> incoming;
  for (const Buffer& buffer : buffers) {
    (sends ? outgoing : incoming).push_back({sends ? to : from, buffer});
  }
  return collectives_.exchange({{from, to}, Lane::pipeline}, outgoing, incoming, {.label = label})
      .then([](const Exchanged& done) { return done.received; });
}

Future<> StageActor::handle(const SendTensors& request) {
  const Rank self = address().rank;
  const Rank peer = setting_.members[request.peer];
  const auto header = transfer(self, peer, {request.message.header}, "shapes for " + request.label);
  return when_all(
      {header.done(), transfer(self, peer, request.message.contents, request.label).done()});
}

Future<StageMessage> StageActor::handle(ReceiveTensors request) {
  const Rank self = address().rank;
  const Rank peer = setting_.members[request.peer];
  const Promise<> placed;
  const Future<> turn = std::exchange(turns_[peer], placed.future());
  co_await turn;
  const std::vector header{Buffer::allocate(message_header_bytes)};
  co_await transfer(peer, self, header, "shapes for " + request.label);
  StageMessage message = request.make_room(header.front());
  const auto contents = transfer(peer, self, message.contents, request.label);
  placed.fulfil();
  message.contents = co_await contents;
  co_return message;
}

Future<> StageActor::drain(std::size_t left) {
  for (; walk_.sending.size() > left; walk_.sending.pop_front()) co_await walk_.sending.front();
}

Future<> StageActor::start_transfer(StageAction action) {
  // This bounds what a rank that only runs forward piles up for a slower one.
  constexpr std::size_t most_sends_under_way = 4;
  const Task& task = action.task;
  const TaskOrder& order = walk_.schedule.plan->order;
  if (action.verb == StageAction::Verb::send) {
    walk_.sending.push_back(handle(SendTensors{order.rank_of(task.stage), describe(task),
                                               std::move(walk_.outbox.extract(task).mapped())}));
    return drain(setting_.waits ? 0 : most_sends_under_way);
  }
  const Future<StageMessage> arrival =
      handle(ReceiveTensors{order.rank_of(order.source_of(task).value().stage), describe(task),
                            walk_.schedule.make_room});
  walk_.inbox.emplace(task, arrival);
  return setting_.waits ? arrival.done() : Future<>();
}

// Some data ranks have no microbatch in the last round, and skip its actions. All ranks join after
// each run of such actions, so that those ranks follow the others there, and the join has one place
// in the order of all ranks' actions.
Future<Assignment> StageActor::handle(NextAssignment request) {
  using enum Assignment::Kind;
  if (request.output) walk_.outbox.insert(std::move(*request.output));
  const auto& [plan, count, make_room] = walk_.schedule;
  while (walk_.position < plan->program.size()) {
    const StageAction& action = plan->program[walk_.position];
    const bool computes = action.verb == StageAction::Verb::compute;
    const std::int64_t first = action.task.microbatch * setting_.data_ranks;
    if (first + setting_.data_ranks > count) {
      walk_.is_join_due |= computes;
    } else if (std::exchange(walk_.is_join_due, false)) {
      co_return Assignment{join};
    }
    ++walk_.position;
    if (first + setting_.data_rank >= count) continue;
    if (!computes) {
      co_await start_transfer(action);
      continue;
    }
    Assignment assignment{compute, action.task};
    if (const auto input = walk_.inbox.extract(action.task))
      assignment.input = co_await input.mapped();
    co_return assignment;
  }
  if (std::exchange(walk_.is_join_due, false)) co_return Assignment{join};
  co_await drain(0);
  co_return Assignment{end};
}

}  // namespace stretto::detail::inline strategies
