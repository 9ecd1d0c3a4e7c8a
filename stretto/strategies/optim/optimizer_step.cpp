#include "stretto/strategies/optim/optimizer_step.hpp"

#include <cmath>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/strategies/optim/exact_sum.hpp"
#include "stretto/strategies/optim/torch_updater.hpp"
#include "stretto/tensors/staging.hpp"
#include "stretto/tensors/torch_internals.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline strategies {
namespace {

// The loss is a sum, whose gradient is already larger than a mean's by the count. So the scale
// starts far lower than PyTorch's, and may fall below 1.
constexpr double first_loss_scale = 16;
constexpr double least_loss_scale = 0x1p-24;
constexpr double greatest_loss_scale = 0x1p24;
constexpr int steps_between_doublings = 500;

// Short enough that a norm in fp32 loses no digit that matters. A GPU's kernel cuts a tensor
// into such chunks by itself.
constexpr std::int64_t norm_chunk = 1 << 16;

/// The terms of a sum over ranks: one, or the bins of an exact sum.
at::Tensor squared_norm_of(const std::vector<at::Tensor>& tensors, bool is_exact) {
  if (is_exact) return binned_squares(tensors);
  std::vector<at::Tensor> norms;
  for (const at::Tensor& each : tensors) {
    std::ranges::move(norm_of_each(each.is_cpu() ? each.split(norm_chunk) : std::vector{each}),
                      std::back_inserter(norms));
  }
  if (norms.empty()) return at::zeros({1}, at::kDouble);
  return at::stack(norms).to(at::kDouble).square().sum(0, /*keepdim=*/true);
}

PeerGroup peer_group_of(const EngineContext& context, std::uint64_t engine) {
  const World& stages = context.mesh.pipeline;
  return {hash_of(WorldAccess::members(context.everyone), engine, stages.rank()),
          context.everyone.size() / stages.size()};
}

}  // namespace

OptimizerStep::OptimizerStep(const EngineContext& context, Weights& weights, Gradients& gradients,
                             ReplicatedParameters& replicated, Optimizer optimizer,
                             std::uint64_t engine)
    : context_(context),
      weights_(weights),
      gradients_(gradients),
      replicated_(replicated),
      updater_(std::make_unique<TorchUpdater>(context, weights, std::move(optimizer))),
      counters_{.loss_scale = first_loss_scale},
      waited_at_last_step_(context.rank_context.waited()),
      work_time_(peer_group_of(context, engine)) {}

void OptimizerStep::count_loss(const at::Tensor& loss_sum, std::int64_t count) {
  context_.wait_for_last_stream();
  at::Tensor value =
      loss_sum.detach().to(context_.on_device(at::kDouble), false, true).reshape({1});
  if (context_.options.reproducible) value = binned(value);
  tally_.loss_sum = tally_.loss_sum.defined() ? tally_.loss_sum + value : value;
  tally_.count += count;
  ++microbatches_;
}

at::Tensor OptimizerStep::squared_norm() {
  std::vector<at::Tensor> sums;
  for (Index flat = 0; flat < context_.table.flats.size(); ++flat) {
    const at::Tensor sum = gradients_.sum(flat);
    if (sum.defined() && context_.table.flats[flat].groups->is_first_replica &&
        replicated_.is_first_copy(flat) && !gradients_.is_unreduced(flat)) {
      sums.push_back(sum);
    }
  }
  return squared_norm_of(sums, context_.options.reproducible);
}

double OptimizerStep::settled_squared_norm() {
  const SettledGradients& settled = gradients_.settled();
  if (const std::optional<double> known = settled.squared_norm()) return *known;
  std::vector<at::Tensor> pieces;
  for (Index index = 0; index < context_.table.parameters.size(); ++index) {
    const at::Tensor& piece = settled.undivided()[index];
    const Index flat = context_.table.parameters[index].flat;
    if (piece.defined() && context_.table.flats[flat].groups->is_first_replica &&
        replicated_.is_first_copy(flat)) {
      pieces.push_back(piece);
    }
  }
  const at::Tensor sum = upload(squared_norm_of(pieces, context_.options.reproducible),
                                context_.rank_context.device());
  context_.everyone.all_reduce(sum);
  return download(context_.rank_context, sum).sum().item<double>();
}

at::Tensor OptimizerStep::all_reduce_with_norm(const at::Tensor& own) {
  const at::Device device = context_.rank_context.device();
  const at::Tensor norm = upload(squared_norm(), device);
  const bool has_loss = tally_.loss_sum.defined() && context_.mesh.tensor.rank() == 0;
  const at::Tensor terms =
      at::cat({upload(own, device), norm, has_loss ? tally_.loss_sum : at::zeros_like(norm)});
  context_.everyone.all_reduce(terms);
  const at::Tensor all = download(context_.rank_context, terms);
  const at::Tensor sums = all.narrow(0, 0, own.numel());
  sums.narrow(0, 0, 2).copy_(all.slice(0, own.numel()).view({2, -1}).sum(1));
  return sums;
}

OptimizerStep::Totals OptimizerStep::all_reduce_totals() {
  const ParameterTable& table = context_.table;
  std::vector<double> own{0,
                          0,
                          static_cast<double>(tally_.count),
                          tally_.loss_sum.defined() ? 1. : 0.,
                          tally_.has_plain_pass ? 1. : 0.,
                          tally_.has_foreign_pass ? 1. : 0.,
                          has_worked_in_step() ? 1. : 0.};
  for (Index index = 0; index < table.parameters.size(); ++index) {
    own.push_back(gradients_.is_used(index) ? 1 : 0);
  }
  for (Index flat = 0; flat < table.flats.size(); ++flat) {
    own.push_back(gradients_.is_unreduced(flat) ? 1 : 0);
  }
  at::Tensor sums = at::tensor(own, at::kDouble);
  // With pipeline or tensor ranks, the norm is left to the second all-reduce, so that the host
  // waits for the device only once.
  if (context_.splits_model()) {
    context_.mesh.data.all_reduce(sums);
  } else {
    sums = all_reduce_with_norm(sums);
  }
  const auto* next = sums.const_data_ptr<double>();
  Totals totals{*next++, *next++, *next++, *next++, *next++, *next++, *next++};
  while (totals.used.size() < table.parameters.size()) totals.used.push_back(*next++ > 0);
  for (Index flat = 0; flat < table.flats.size(); ++flat) {
    if (*next++ > 0) totals.unreduced.push_back(flat);
  }
  return totals;
}

// The data ranks of a stage have the same totals by now, and so do its tensor ranks.
void OptimizerStep::all_reduce_across_model(Totals& totals) {
  replicated_.combine_gradients(gradients_, totals.used);
  const bool is_first_holder = context_.mesh.data.rank() == 0 && context_.mesh.tensor.rank() == 0;
  const std::array fields{&totals.squared_norm,   &totals.loss_sum,    &totals.count,
                          &totals.counting_ranks, &totals.plain_ranks, &totals.foreign_ranks};
  std::vector<double> own;
  own.reserve(fields.size());
  for (const double* field : fields) own.push_back(is_first_holder ? *field : 0);
  const at::Tensor sums = all_reduce_with_norm(at::tensor(own, at::kDouble));
  const auto* next = sums.const_data_ptr<double>();
  for (double* field : fields) *field = *next++;
}

void OptimizerStep::check_passes(const Totals& totals) {
  const char* fault = nullptr;
  const bool is_plain = totals.plain_ranks > 0;
  if ((is_plain && totals.counting_ranks > 0) ||
      (round_.count > 0 && round_.is_plain != is_plain)) {
    fault =
        "this step has gradients from Engine::backward and from a backward pass that it did not "
        "start: use one kind, or call zero_grad() after another engine's loss has passed through";
  } else if (totals.foreign_ranks > 0) {
    fault =
        "its gradient comes from another engine's backward, which is scaled for that engine: give "
        "both models to one engine, or call loss.backward() on a mean";
  } else if (totals.plain_ranks > 0 && context_.options.precision == Precision::fp16) {
    fault = "fp16 has to scale the loss: call Engine::backward instead of loss.backward()";
  }
  if (!fault) return;
  discard();
  throw UsageError(fmt::format("step {}: {}", number(), fault));
}

bool OptimizerStep::settle() {
  const at::NoGradGuard no_grad;
  SettledGradients& settled = gradients_.settled();
  gradients_.flush();
  Totals totals = all_reduce_totals();
  // A gradient is still unreduced if some rank's last pass was an accumulate(), or added to it
  // late.
  if (!totals.unreduced.empty()) {
    for (const Index flat : totals.unreduced) gradients_.reduce(flat);
    totals = all_reduce_totals();
  }
  if (context_.splits_model()) all_reduce_across_model(totals);
  const bool has_passes = totals.counting_ranks + totals.plain_ranks > 0;
  if (has_passes) {
    check_passes(totals);
    const ParameterTable& table = context_.table;
    std::vector<at::Tensor> pieces(table.parameters.size());
    for (Index index = 0; index < pieces.size(); ++index) {
      const Parameter& parameter = table.parameters[index];
      if (!totals.used[index]) continue;
      pieces[index] = table.piece(parameter).in_shard.of(gradients_.sum(parameter.flat));
    }
    settled.drop_spent();
    // However often it is settled, a step's gradient is one mean over its ranks or its items.
    const bool is_plain = totals.plain_ranks > 0;
    const double ranks = round_.count > 0 ? totals.working_ranks : totals.plain_ranks;
    const auto total = [&](double before) { return is_plain ? ranks : before + totals.count; };
    round_ = {true, has_worked_in_step(), is_plain, round_.loss_sum + totals.loss_sum,
              total(round_.count)};
    if (total(0) > 0) settled.add(std::move(pieces), total, loss_scale(), totals.squared_norm);
  }
  gradients_.clear();
  tally_ = {};
  return has_passes;
}

// All ranks divide now, and forget the norm, so that the step is the same on each.
bool OptimizerStep::hand_out_gradients() {
  const bool has_passes = settle();
  gradients_.settled().pieces();
  return has_passes;
}

void OptimizerStep::set_gradient(Index parameter, at::Tensor piece) {
  if (!round_.has_gradient) round_ = {.has_gradient = true, .is_plain = true};
  gradients_.settled().set(parameter, std::move(piece));
}

void OptimizerStep::reset_gradient(Index parameter, bool keeps_zeros) {
  SettledGradients& settled = gradients_.settled();
  settled.reset(parameter, keeps_zeros);
  if (round_.has_gradient && !settled.is_open()) round_ = {.has_gradient = true, .is_plain = true};
}

void OptimizerStep::go_on_with(const Round& round) {
  round_ = round;
  gradients_.settled() = SettledGradients(context_.table.parameters.size(), round.count);
}

StepResult OptimizerStep::step(double lr, std::size_t optimizer) {
  const ProfiledRange range("step");
  const at::NoGradGuard no_grad;
  settle();
  SettledGradients& settled = gradients_.settled();
  const Round round = std::exchange(round_, {});
  if (!round.has_gradient && !last_step_) {
    throw UsageError(fmt::format(
        "step {}: no rank has run a backward pass since the last step: call Engine::backward first",
        number()));
  }
  if (!round.has_gradient) {
    update(*last_step_, optimizer);
    settled.spend(updater_->left_to_others(optimizer));
    return *last_step_;
  }

  const EngineOptions& options = context_.options;
  StepResult result{.step = number(),
                    .count = static_cast<std::int64_t>(round.count),
                    .lr = options.schedule ? options.schedule(number(), lr) : lr,
                    .skipped = true,
                    .loss_scale = loss_scale()};
  if (round.count > 0 || round.is_plain) {
    result.loss = round.is_plain ? NAN : round.loss_sum / round.count;
    result.grad_norm = std::sqrt(settled_squared_norm()) / settled.divisor();
    result.skipped = !std::isfinite(result.grad_norm);
    result_ = result;
    // As torch.nn.utils.clip_grad_norm_ has it.
    if (!result.skipped && options.clip > 0)
      settled.divide_by(std::max(1.0, (result.grad_norm + 1e-6) / options.clip));
    if (options.precision == Precision::fp16) adapt_loss_scale(!result.skipped);
  }
  if (options.strategy && counters_.steps == 0) unshown_.push_back(0);
  if (options.strategy) unshown_.push_back(result.step);
  update(result, optimizer);
  result.wait_seconds = to_seconds(time_step());
  settled.spend(updater_->left_to_others(optimizer));
  ++counters_.steps;
  last_step_ = result;
  return result;
}

Duration OptimizerStep::time_step() {
  const TimePoint now = context_.now();
  const Duration so_far = context_.rank_context.waited();
  const Duration waited = so_far - std::exchange(waited_at_last_step_, so_far);
  const Duration work = now - std::exchange(end_of_last_step_, now) - waited;
  if (const auto work_time = work_time_.add(number(), work, std::exchange(microbatches_, 0))) {
    context_.rank_context.runtime().report_work_time(*work_time);
  }
  return waited;
}

bool OptimizerStep::is_last_optimizer(std::size_t optimizer) {
  const SettledGradients& settled = gradients_.settled();
  return std::ranges::all_of(updater_->left_to_others(optimizer), [&](Index index) {
    return settled.is_spent(index) || !settled.undivided()[index].defined();
  });
}

// Each flat is all-gathered while the next is updated, unless a strategy may change it once more.
void OptimizerStep::update(const StepResult& result, std::size_t optimizer) {
  const bool shows = !unshown_.empty() && is_last_optimizer(optimizer);
  // A step that not every optimizer with a gradient has taken is shown once the next one comes.
  const bool shows_earlier = unshown_.size() > 1;
  if (result.skipped && !shows && !shows_earlier) return;
  weights_.begin_change();
  weights_.absorb_writes();
  for (; unshown_.size() > 1; unshown_.erase(unshown_.begin()))
    weights_.show_to_strategy(unshown_.front());
  const TimePoint began = context_.now();
  if (!result.skipped) {
    updater_->update({gradients_.settled(), optimizer, result.lr, [&](Index flat) {
                        if (!shows && !shows_earlier) weights_.all_gather_update(flat);
                      }});
  }
  context_.rank_context.runtime().timeline().record(
      {"compute", "optimizer", began, context_.now()});
  if (shows) weights_.show_to_strategy(std::exchange(unshown_, {}).front());
  if (shows || shows_earlier) {
    for (Index flat = 0; flat < context_.table.flats.size(); ++flat) {
      if (context_.table.flats[flat].trainable) weights_.all_gather_update(flat);
    }
  }
  weights_.end_change();
  // The program may stop its strategy after any step, so no gather may be left waiting for it.
  if (context_.options.strategy)
    context_.rank_context.wait(context_.actor.request(AwaitCalls{}, Duration::max()));
}

void OptimizerStep::adapt_loss_scale(bool was_finite) {
  auto& [steps, finite_steps, scale, lr] = counters_;
  finite_steps = was_finite ? finite_steps + 1 : 0;
  if (!was_finite) {
    scale = std::max(scale / 2, least_loss_scale);
  } else if (finite_steps % steps_between_doublings == 0) {
    scale = std::min(scale * 2, greatest_loss_scale);
  }
}

void OptimizerStep::discard() {
  gradients_.clear();
  gradients_.settled().clear();
  last_step_.reset();
  round_ = {};
  tally_ = {};
}

}  // namespace stretto::detail::inline strategies
