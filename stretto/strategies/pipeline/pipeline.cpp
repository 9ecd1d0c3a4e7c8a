#include "stretto/strategies/pipeline/pipeline.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stretto/tensors/staging.hpp"

namespace stretto::detail::inline strategies {
namespace {

using Pass = Task::Pass;

// A bound is needed because a rank's program is built in full before it runs.
constexpr std::int64_t most_rounds = 1 << 20;

template <class Map>
auto take_out(Map& map, const typename Map::key_type& key) {
  return std::move(map.extract(key).mapped());
}

}  // namespace

Pipeline::Pipeline(ShardedModel& model, AutogradHooks& hooks, Dealer& dealer, BlockSequence& blocks)
    : model_(model),
      context_(model.context()),
      hooks_(hooks),
      dealer_(dealer),
      blocks_(blocks),
      p2p_channel_(context_, model.actor_name("stage")) {}

std::shared_ptr<const StagePlan> Pipeline::plan_for(std::int64_t rounds, bool trains) {
  std::shared_ptr<const StagePlan>& plan = plans_[trains ? 1 : 0];
  if (!plan || plan->rounds != rounds) {
    const TaskOrder order = order_tasks(context_.options.pipeline, rounds, trains);
    plan = std::make_shared<StagePlan>(
        StagePlan{rounds, order, write_programs(order)[context_.mesh.pipeline.rank()]});
  }
  return plan;
}

void Pipeline::run(const Microbatches& microbatches, const LossFunction& loss, std::int64_t dealt) {
  ScheduleRun schedule_run{
      .microbatches = microbatches, .loss = loss, .trains = true, .dealt = dealt};
  run_schedule(schedule_run, "Engine::run");
}

double Pipeline::evaluate(const Microbatches& microbatches, const LossFunction& loss) {
  ScheduleRun schedule_run{.microbatches = microbatches, .loss = loss, .trains = false};
  schedule_run.totals = at::zeros({2}, context_.on_device(at::kDouble));
  run_schedule(schedule_run, "Engine::evaluate");
  const at::Tensor totals = model_.sum(schedule_run.totals);
  if (has_peers()) context_.mesh.pipeline.all_reduce(totals);
  return download(context_.rank_context, totals[0] / totals[1]).item<double>();
}

void Pipeline::run_schedule(ScheduleRun& schedule_run, const char* call) {
  hooks_.expect_idle(call);
  const std::int64_t count = schedule_run.microbatches.count;
  if (count < 0 || !schedule_run.microbatches.load || !schedule_run.loss) {
    throw UsageError(fmt::format("{} takes a count of 0 or more, a `load` and a loss", call));
  }
  UnevenJoin::of(context_.mesh.pipeline).log(checks::RunMicrobatches{call, count});
  const World& data = context_.mesh.data;
  if (count / data.size() > most_rounds) {
    throw UsageError(fmt::format("{} takes at most {} microbatches for each data rank, not {}",
                                 call, most_rounds, count / data.size()));
  }
  if (schedule_run.trains && dealer_.adapts()) {
    return dealer_.deal(count, schedule_run.dealt,
                        [&](std::int64_t index) { run_whole(schedule_run, index); });
  }
  schedule_run.plan = plan_for((count + data.size() - 1) / data.size(), schedule_run.trains);
  p2p_channel_.begin(schedule_run.plan, count);
  for (Output output;;) {
    auto [assignment, input] = p2p_channel_.next(std::exchange(output, std::nullopt));
    if (assignment.kind == Assignment::Kind::end) break;
    if (assignment.kind == Assignment::Kind::join) {
      model_.uneven_join().join(call, Urgency::step);
    } else {
      output = run_task(schedule_run, assignment.task, std::move(input));
    }
  }
  if (has_peers()) hooks_.conclude_sequence_check();
}

Loss Pipeline::score(const ScheduleRun& schedule_run, int stage, Microbatch microbatch) {
  for (at::Tensor& target : microbatch.targets) {
    if (target.defined()) target = upload(target, context_.rank_context.device());
  }
  const Tensors outputs = blocks_.forward(stage, std::move(microbatch.inputs), microbatch.targets);
  Loss loss = schedule_run.loss(outputs, microbatch.targets);
  AutogradHooks::check_loss(loss.sum, loss.count, schedule_run.trains);
  return loss;
}

void Pipeline::run_whole(const ScheduleRun& schedule_run, std::int64_t index) {
  const Loss loss = score(schedule_run, 0, schedule_run.microbatches.load(index));
  hooks_.backward(loss.sum, loss.count, {});
}

Pipeline::Output Pipeline::run_task(ScheduleRun& schedule_run, const Task& task, Tensors input) {
  if (task.pass == Pass::forward) return run_forward(schedule_run, task, std::move(input));
  if (task.pass == Pass::backward) return run_backward(schedule_run, task, input);
  const TimePoint began = context_.now();
  hooks_.run_deferred(
      take_out(schedule_run.in_flight, {task.stage, task.microbatch}).weight_gradients);
  context_.rank_context.runtime().timeline().record(
      {"compute", "weight gradients", began, context_.now()});
  return std::nullopt;
}

Pipeline::Output Pipeline::run_forward(ScheduleRun& schedule_run, const Task& task, Tensors input) {
  const World& data = context_.mesh.data;
  const std::int64_t index = (task.microbatch * data.size()) + data.rank();
  const bool is_first = task.stage == 0;
  const bool is_last = task.stage == schedule_run.plan->order.stages - 1;
  Microbatch microbatch =
      is_first || is_last ? schedule_run.microbatches.load(index) : Microbatch{};
  MicrobatchState state;
  if (!is_first) {
    microbatch.inputs = state.inputs = std::move(input);
    // A block may change its input in place, which autograd forbids on a leaf.
    for (at::Tensor& each : microbatch.inputs) {
      if (each.defined() && each.requires_grad()) each = each.clone();
    }
  }
  if (schedule_run.trains) hooks_.start_microbatch(schedule_run.dealt + index);
  Output output;
  if (is_last) {
    const Loss loss = score(schedule_run, task.stage, std::move(microbatch));
    state.outputs = {loss.sum};
    state.count = loss.count;
    if (!schedule_run.trains && loss.count > 0) {
      schedule_run.totals[0] += loss.sum.reshape({});
      schedule_run.totals[1] += loss.count;
    }
  } else {
    state.outputs = blocks_.forward(task.stage, std::move(microbatch.inputs), std::nullopt);
    output.emplace(Task{Pass::forward, task.stage + 1, task.microbatch}, state.outputs);
  }
  if (schedule_run.trains) schedule_run.in_flight[{task.stage, task.microbatch}] = std::move(state);
  return output;
}

Pipeline::Output Pipeline::run_backward(ScheduleRun& schedule_run, const Task& task,
                                        const Tensors& input) {
  const StagePlan& plan = *schedule_run.plan;
  const MicrobatchState state = take_out(schedule_run.in_flight, {task.stage, task.microbatch});
  // All data ranks reduce in the same round, the last, whether they work in it or follow.
  PassOptions options{.is_last = task.microbatch == plan.rounds - 1};
  if (plan.order.splits_backward) {
    options.deferred = &schedule_run.in_flight[{task.stage, task.microbatch}].weight_gradients;
  }
  const bool has_loss = task.stage == plan.order.stages - 1;
  if (has_loss) {
    hooks_.backward(state.outputs.front(), state.count, options);
  } else {
    hooks_.backward(state.outputs, input, options);
  }
  if (task.stage == 0) return std::nullopt;
  Tensors gradients;
  for (const at::Tensor& each : state.inputs) {
    at::Tensor& gradient = gradients.emplace_back();
    if (!each.defined() || !each.requires_grad()) continue;
    // Zeros still take the earlier stages through their backward passes, as their peers expect.
    const bool is_void = has_loss && state.count == 0 && !context_.shares_microbatches();
    gradient = is_void ? at::zeros_like(each) : each.grad();
  }
  return std::pair(Task{Pass::backward, task.stage - 1, task.microbatch}, std::move(gradients));
}

Tensors Pipeline::forward(const Tensors& inputs) {
  if (!has_peers()) return blocks_.forward(0, inputs);
  const at::NoGradGuard no_grad;
  const std::string label = "Engine::forward";
  const World& ranks = context_.mesh.pipeline;
  UnevenJoin::of(ranks).log(checks::PipelineForward{});
  const int last_rank = ranks.size() - 1;
  // A stage receives as soon as it has sent, so each send may be waited for.
  const auto send = [&](Rank peer, const Tensors& tensors) {
    context_.rank_context.wait(p2p_channel_.send(peer, label, tensors));
  };
  Tensors values = inputs;
  for (int stage = ranks.rank(); stage < blocks_.stages(); stage += ranks.size()) {
    if (stage > 0) values = p2p_channel_.receive((stage - 1) % ranks.size(), label);
    values = blocks_.forward(stage, std::move(values));
    if (stage + 1 < blocks_.stages()) send((stage + 1) % ranks.size(), values);
  }
  if (ranks.rank() == last_rank) {
    for (Rank peer = 0; peer < last_rank; ++peer) send(peer, values);
  } else {
    values = p2p_channel_.receive(last_rank, label);
  }
  hooks_.conclude_sequence_check();
  return values;
}

}  // namespace stretto::detail::inline strategies
