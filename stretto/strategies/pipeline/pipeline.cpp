#include "stretto/strategies/pipeline/pipeline.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stretto/tensors/staging.hpp"

namespace stretto::detail {
namespace {

using Pass = Task::Pass;

// A program is written out whole.
constexpr std::int64_t most_rounds = 1 << 20;

template <class Map>
auto take_out(Map& map, const typename Map::key_type& key) {
  return std::move(map.extract(key).mapped());
}

}  // namespace

Pipeline::Pipeline(ShardedModel& model, Passes& passes, BlockSequence& blocks)
    : model_(model), context_(model.context()), passes_(passes), blocks_(blocks) {
  if (context_.mesh.pipeline.size() > 1) courier_.emplace(context_, model.actor_name("stage"));
}

const Pipeline::Plan& Pipeline::plan_for(std::int64_t rounds, bool trains) {
  Plan& plan = plans_[trains ? 1 : 0];
  if (plan.rounds != rounds) {
    plan.order = order_tasks(context_.options.pipeline, rounds, trains);
    plan.program = write_programs(plan.order)[context_.mesh.pipeline.rank()];
    plan.rounds = rounds;
  }
  return plan;
}

void Pipeline::run(const Microbatches& microbatches, const LossFunction& loss, std::int64_t dealt) {
  Walk walk{.microbatches = microbatches, .loss = loss, .trains = true, .dealt = dealt};
  take(walk, "Engine::run");
}

double Pipeline::evaluate(const Microbatches& microbatches, const LossFunction& loss) {
  Walk walk{.microbatches = microbatches, .loss = loss, .trains = false};
  walk.totals = at::zeros({2}, context_.on_device(at::kDouble));
  take(walk, "Engine::evaluate");
  const at::Tensor totals = model_.sum(walk.totals);
  if (courier_) context_.mesh.pipeline.all_reduce(totals);
  return download(context_.site, totals[0] / totals[1]).item<double>();
}

void Pipeline::take(Walk& walk, const char* call) {
  passes_.expect_idle(call);
  const std::int64_t count = walk.microbatches.count;
  if (count < 0 || !walk.microbatches.load || !walk.loss) {
    throw UsageError(fmt::format("{} takes a count of 0 or more, a `load` and a loss", call));
  }
  Lockstep::of(context_.mesh.pipeline)
      .announce(fmt::format("gave {} {} microbatches", call, count));
  const World& data = context_.mesh.data;
  if (count / data.size() > most_rounds) {
    throw UsageError(fmt::format("{} takes at most {} microbatches for each data rank, not {}",
                                 call, most_rounds, count / data.size()));
  }
  walk.plan = &plan_for((count + data.size() - 1) / data.size(), walk.trains);

  // A meeting stands right after each stretch of the partial round, so it too has one place in the
  // order of all ranks' actions.
  bool owes_meeting = false;
  for (const StageAction& action : walk.plan->program) {
    const std::int64_t first = action.task.microbatch * data.size();
    if (first + data.size() > count) {
      owes_meeting |= action.verb == StageAction::Verb::compute;
    } else if (std::exchange(owes_meeting, false)) {
      model_.lockstep().meet(call);
    }
    if (first + data.rank() < count) act(walk, action);
  }
  if (owes_meeting) model_.lockstep().meet(call);
  if (!courier_) return;
  courier_->drain();
  passes_.conclude_sequence_check();
}

void Pipeline::act(Walk& walk, const StageAction& action) {
  const Task& task = action.task;
  const TaskOrder& order = walk.plan->order;
  if (action.verb == StageAction::Verb::send) {
    courier_->send(order.rank_of(task.stage), describe(task), take_out(walk.outbox, task));
  } else if (action.verb == StageAction::Verb::receive) {
    walk.inbox[task] =
        courier_->receive(order.rank_of(order.source_of(task)->stage), describe(task));
  } else if (task.pass == Pass::forward) {
    go_forward(walk, task);
  } else if (task.pass == Pass::backward) {
    go_backward(walk, task);
  } else {
    const TimePoint began = std::chrono::steady_clock::now();
    passes_.catch_up(take_out(walk.flights, {task.stage, task.microbatch}).weight_gradients);
    context_.site.node().timeline().record(
        {"compute", "weight gradients", began, std::chrono::steady_clock::now()});
  }
}

void Pipeline::go_forward(Walk& walk, const Task& task) {
  const World& data = context_.mesh.data;
  const std::int64_t index = (task.microbatch * data.size()) + data.rank();
  const bool is_first = task.stage == 0;
  const bool is_last = task.stage == walk.plan->order.stages - 1;
  Microbatch microbatch = is_first || is_last ? walk.microbatches.load(index) : Microbatch{};
  Flight flight;
  if (!is_first) {
    microbatch.inputs = flight.inputs = take_out(walk.inbox, task)();
    // A block may change its input in place, which autograd forbids on a leaf.
    for (at::Tensor& input : microbatch.inputs) {
      if (input.defined() && input.requires_grad()) input = input.clone();
    }
  }
  if (walk.trains) passes_.start_microbatch(walk.dealt + index);
  for (at::Tensor& target : microbatch.targets) {
    if (is_last && target.defined()) target = upload(target, context_.site.device());
  }
  flight.outputs = blocks_.forward(task.stage, std::move(microbatch.inputs),
                                   is_last ? std::optional(microbatch.targets) : std::nullopt);

  if (is_last) {
    const Loss loss = walk.loss(flight.outputs, microbatch.targets);
    Passes::check_loss(loss.sum, loss.count, walk.trains);
    flight.outputs = {loss.sum};
    flight.count = loss.count;
    if (!walk.trains && loss.count > 0) {
      walk.totals[0] += loss.sum.reshape({});
      walk.totals[1] += loss.count;
    }
  } else {
    walk.outbox[{Pass::forward, task.stage + 1, task.microbatch}] = flight.outputs;
  }
  if (walk.trains) walk.flights[{task.stage, task.microbatch}] = std::move(flight);
}

void Pipeline::go_backward(Walk& walk, const Task& task) {
  const Plan& plan = *walk.plan;
  const Flight flight = take_out(walk.flights, {task.stage, task.microbatch});
  // All data ranks reduce in the same round, the last, whether they work in it or follow.
  PassOptions options{.is_last = task.microbatch == plan.rounds - 1};
  if (plan.order.splits_backward) {
    options.put_off = &walk.flights[{task.stage, task.microbatch}].weight_gradients;
  }
  const bool has_loss = task.stage == plan.order.stages - 1;
  if (has_loss) {
    passes_.backward(flight.outputs.front(), flight.count, options);
  } else {
    passes_.backward(flight.outputs, take_out(walk.inbox, task)(), options);
  }
  if (task.stage == 0) return;

  Tensors& gradients = walk.outbox[{Pass::backward, task.stage - 1, task.microbatch}];
  for (const at::Tensor& input : flight.inputs) {
    at::Tensor& gradient = gradients.emplace_back();
    if (!input.defined() || !input.requires_grad()) continue;
    // Zeros still take the earlier stages through their backward passes, as their peers expect.
    const bool is_void = has_loss && flight.count == 0;
    gradient = is_void ? at::zeros_like(input) : input.grad();
  }
}

Tensors Pipeline::forward(const Tensors& inputs) {
  if (!courier_) return blocks_.forward(0, inputs);
  const at::NoGradGuard no_grad;
  const std::string label = "Engine::forward";
  const World& ranks = context_.mesh.pipeline;
  Lockstep::of(ranks).announce("called " + label);
  const int last_rank = ranks.size() - 1;
  Tensors values = inputs;
  for (int stage = ranks.rank(); stage < blocks_.stages(); stage += ranks.size()) {
    if (stage > 0) values = courier_->receive((stage - 1) % ranks.size(), label)();
    values = blocks_.forward(stage, std::move(values));
    if (stage + 1 < blocks_.stages()) courier_->send((stage + 1) % ranks.size(), label, values);
  }
  if (ranks.rank() == last_rank) {
    for (Rank peer = 0; peer < last_rank; ++peer) courier_->send(peer, label, values);
  } else {
    values = courier_->receive(last_rank, label)();
  }
  courier_->drain();
  passes_.conclude_sequence_check();
  return values;
}

}  // namespace stretto::detail
