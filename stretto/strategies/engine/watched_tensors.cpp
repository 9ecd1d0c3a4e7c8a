#include "stretto/strategies/engine/watched_tensors.hpp"

#include <set>

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/tensors/staging.hpp"

namespace stretto::detail::inline strategies {
namespace {

bool has_write(const std::vector<TensorUse>& uses) {
  return std::ranges::any_of(uses, &TensorUse::writes);
}

/// The parameter that a view of this flat's storage lies in.
Index parameter_under(const at::Tensor& view, const FlatParameter& flat,
                      const ParameterTable& table) {
  const auto offset = static_cast<std::int64_t>(view.storage_offset() * view.itemsize() /
                                                c10::elementSize(flat.compute_type));
  const auto end_of = [&](Index index) { return table.parameters[index].range.end(); };
  return *std::ranges::upper_bound(flat.parameters, offset, {}, end_of);
}

bool is_same_view(const at::Tensor& one, const at::Tensor& other) {
  return lies_in(one, other.storage()) && one.storage_offset() == other.storage_offset() &&
         one.sizes() == other.sizes() && one.strides() == other.strides();
}

std::string gradient_of(const Parameter& parameter) {
  return fmt::format("the gradient of {:?}", parameter.info.name);
}

}  // namespace

WatchedTensors::WatchedTensors(ShardedModel& model, const AutogradHooks& hooks)
    : model_(model),
      hooks_(hooks),
      context_(model.context()),
      table_(context_.table),
      replacements_(table_.parameters.size()),
      gradients_(table_.parameters.size()),
      is_shown_(gradients_.size()) {
  for (Index flat = 0; flat < table_.flats.size(); ++flat) {
    set_watcher(model.weights().storage(flat),
                [this, flat](const auto& uses) { return use_weights(flat, uses); });
  }
  for (Index index = 0; index < table_.parameters.size(); ++index) {
    for (const at::Tensor& handle : table_.parameters[index].handles) watch(index, handle);
  }
}

void WatchedTensors::watch(Index index, const at::Tensor& handle) {
  set_watched(handle, true);
  set_mark(handle, replacements_[index]);
}

// In one process it would still have the old values, and here those are gone.
void WatchedTensors::expect_current(Index index, const at::Tensor& view) const {
  if (mark_of(view).value_or(replacements_[index]) == replacements_[index]) return;
  throw UsageError(fmt::format(
      "this tensor was taken from {:?} before set_data gave that other values: keep a clone()",
      table_.parameters[index].info.name));
}

WatchedTensors::~WatchedTensors() {
  hide_gradients();
  for (const at::Tensor& gradient : gradients_) {
    if (gradient.defined()) set_watcher(gradient.storage(), {});
  }
  for (Index flat = 0; flat < table_.flats.size(); ++flat) {
    set_watcher(model_.weights().storage(flat), {});
  }
  for (const Parameter& parameter : table_.parameters) {
    for (const at::Tensor& handle : parameter.handles) set_watched(handle, false);
  }
}

void WatchedTensors::expect_whole_model(const std::string& subject) const {
  if (!context_.splits_model()) return;
  throw UsageError(fmt::format(
      "with pipeline or tensor ranks, no rank has the whole model, so it cannot {}: use the "
      "engine's `clip`, zero_grad and set_parameter",
      subject));
}

Interception WatchedTensors::use_weights(Index flat, const std::vector<TensorUse>& uses) {
  Weights& weights = model_.weights();
  const FlatParameter& entry = table_.flats[flat];
  const bool has_memory = !weights.is_sharded(entry.unit) || weights.is_unsharded(entry.unit);
  if (has_memory && !has_write(uses) && !has_replaced_ && unstored_.empty()) return {};

  std::set<Index> used;
  /// With what is assigned to all of it, if that is more exact than the compute type.
  std::map<Index, at::Tensor> written;
  for (const auto& [tensor, writes, assigned] : uses) {
    const Index index = *used.insert(parameter_under(tensor, entry, table_)).first;
    expect_current(index, tensor);
    if (!writes) continue;
    const bool is_exact = assigned.defined() && entry.master_type != entry.compute_type &&
                          is_same_view(tensor, weights.view_of(index));
    written[index] = is_exact ? assigned.expand_as(tensor) : at::Tensor();
  }
  if (!written.empty()) {
    const std::string& name = table_.parameters[written.begin()->first].info.name;
    expect_whole_model(fmt::format("write to {:?}", name));
    if (is_in_backward()) {
      throw UsageError(fmt::format(
          "{:?} was written to in backward, where other ranks are still using it: write to it "
          "after backward, and not in a unit that is recomputed",
          name));
    }
    weights.await_readers();
  }

  Interception result;
  if (!has_memory) result.memory = at::empty({entry.count}, context_.on_device(entry.compute_type));
  for (const Index index : used) {
    const auto newer = unstored_.find(index);
    if (!has_memory) {
      table_.parameters[index]
          .range.of(result.memory)
          .copy_(newer == unstored_.end() ? weights.fetch(index) : newer->second);
    } else if (newer != unstored_.end() && weights.is_sharded(entry.unit)) {
      // The unit may have been gathered again since the write.
      weights.view_of(index).view(-1).copy_(newer->second);
    }
  }
  result.after = [this, &weights, written, memory = result.memory, type = entry.master_type] {
    for (const auto& [index, exact] : written) {
      if (exact.defined()) {
        unstored_[index] = at::empty(exact.sizes(), context_.on_device(type)).copy_(exact).view(-1);
      } else {
        unstored_[index] = memory.defined() ? table_.parameters[index].range.of(memory)
                                            : weights.view_of(index).flatten().clone();
      }
    }
    if (!written.empty() && hooks_.is_idle()) after_units();
  };
  return result;
}

void WatchedTensors::after_units() {
  for (const auto& [index, whole] : std::exchange(unstored_, {})) write(index, false, whole);
}

Interception WatchedTensors::use_gradient(Index index, const std::vector<TensorUse>& uses) {
  const std::string subject = gradient_of(table_.parameters[index]);
  expect_whole_model("use " + subject);
  hooks_.expect_idle(("an operator on " + subject).c_str());
  const watched_ops::GatherGradient op{index};
  if (context_.data_groups.shards() > 1 || model_.optimizer_step().has_worked()) {
    join("reading a gradient", Urgency::read, op, /*settles=*/true);
  }
  if (context_.data_groups.shards() > 1) log(op, "read " + subject);
  Interception result{gather_gradient(index)};
  if (has_write(uses))
    result.after = [this, index, whole = result.memory] { write(index, true, whole); };
  return result;
}

at::Tensor WatchedTensors::gather_gradient(Index index) {
  const Parameter& parameter = table_.parameters[index];
  const auto options = context_.on_device(table_.flats[parameter.flat].master_type);
  const at::Tensor& piece = model_.gradients().settled().pieces()[index];
  if (!piece.defined()) return at::zeros({parameter.range.count}, options);
  if (context_.data_groups.shards() > 1) return model_.weights().gather(index, piece).flatten();
  return piece.to(options, /*non_blocking=*/false, /*copy=*/true);
}

// Which parameters the other ranks have used is not known yet, so all get a `grad`.
void WatchedTensors::show_gradients() {
  if (std::exchange(shows_all_, true)) return;
  for (Index index = 0; index < gradients_.size(); ++index) {
    const Parameter& parameter = table_.parameters[index];
    if (table_.flats[parameter.flat].trainable && parameter.handles.front().requires_grad()) {
      show_gradient(index);
    }
  }
}

void WatchedTensors::show_gradient(Index index) {
  const Parameter& parameter = table_.parameters[index];
  at::Tensor& gradient = gradients_[index];
  if (!gradient.defined()) {
    const auto options = context_.on_device(table_.flats[parameter.flat].master_type);
    const at::Storage storage = storage_without_memory(
        parameter.range.count * options.dtype().itemsize(), options.device());
    gradient = at::empty({0}, options).set_(storage, 0, parameter.shape);
    detach_memory(storage, gradient_of(parameter) + " has no memory of its own: use its clone()");
    set_watched(gradient, true);
    set_watcher(storage, [this, index](const auto& uses) { return use_gradient(index, uses); });
  }
  for (const at::Tensor& handle : parameter.handles) handle.mutable_grad() = gradient;
  is_shown_[index] = true;
}

void WatchedTensors::hide_gradients() {
  shows_all_ = false;
  for (Index index = 0; index < gradients_.size(); ++index) retire_gradient(index);
}

void WatchedTensors::retire_gradient(Index index) {
  const Parameter& parameter = table_.parameters[index];
  for (const at::Tensor& handle : parameter.handles) handle.mutable_grad().reset();
  is_shown_[index] = false;
  at::Tensor& gradient = gradients_[index];
  if (!gradient.defined() || (gradient.use_count() == 1 && gradient.storage().unique())) return;
  // The program has kept it, and must not find newer values there.
  set_watcher(gradient.storage(), {});
  detach_memory(std::exchange(gradient, {}).storage(),
                gradient_of(parameter) + " has been cleared or replaced: keep a clone()");
}

void WatchedTensors::catch_up() {
  const at::NoGradGuard no_grad;
  after_units();
  take_replaced_weights();
  take_replaced_gradients();
}

// set_data() gives a parameter other memory.
void WatchedTensors::take_replaced_weights() {
  Weights& weights = model_.weights();
  for (Index index = 0; index < table_.parameters.size(); ++index) {
    const Parameter& parameter = table_.parameters[index];
    const std::string& name = parameter.info.name;
    for (const at::Tensor& handle : parameter.handles) {
      if (handle.requires_grad() && !table_.flats[parameter.flat].trainable) {
        throw UsageError(
            fmt::format("parameter {:?} was frozen when the engine took it: copy the model with "
                        "Engine::copy_to, and give the copy to a new engine",
                        name));
      }
      const at::Tensor& own = weights.view_of(index);
      if (is_same_view(handle, own)) continue;
      if (handle.sizes() != own.sizes() || !handle.options().type_equal(own.options())) {
        throw UsageError(fmt::format(
            "parameter {:?} has another shape, type or device than the engine gave it: change "
            "those before making the engine",
            name));
      }
      expect_whole_model(fmt::format("replace {:?}", name));
      const at::Tensor whole = handle.detach().clone(at::MemoryFormat::Contiguous).flatten();
      ++replacements_[index];
      has_replaced_ = true;
      for (const at::Tensor& each : parameter.handles) {
        each.set_data(own);
        watch(index, each);
      }
      write(index, false, whole);
    }
  }
}

void WatchedTensors::take_replaced_gradients() {
  watched_ops::ClearGradients cleared;
  bool keeps_any = false;
  for (Index index = 0; index < gradients_.size(); ++index) {
    const Parameter& parameter = table_.parameters[index];
    if (!table_.flats[parameter.flat].trainable) continue;
    const at::Tensor gradient = parameter.handles.front().grad();
    keeps_any |= gradient.defined();
    if (!gradient.defined()) {
      if (is_shown_[index]) cleared.parameters.push_back(index);
    } else if (!is_shown_[index] || !is_same_view(gradient, gradients_[index])) {
      expect_whole_model("replace " + gradient_of(parameter));
      const at::Tensor whole =
          at::empty(parameter.shape, context_.on_device(table_.flats[parameter.flat].master_type));
      write(index, true, whole.copy_(gradient.to_dense()).flatten());
      retire_gradient(index);
      show_gradient(index);
    }
  }
  if (cleared.parameters.empty()) return;
  expect_whole_model("clear " + gradient_of(table_.parameters[cleared.parameters.front()]));
  join("clearing gradients", Urgency::write, cleared, /*settles=*/keeps_any);
  if (!keeps_any) return model_.execute(ops::ZeroGrad{});
  log(cleared, fmt::format("cleared {} gradients", cleared.parameters.size()));
  follow(wire::encode(watched_ops::Any(cleared)).bytes);
}

Turn WatchedTensors::join(const std::string& what, Urgency urgency, const watched_ops::Any& op,
                          bool settles) {
  const Turn turn = model_.uneven_join().join(what, urgency, hash_of(model_.number(), op));
  if (settles && turn.has_unsettled) {
    log(watched_ops::Settle{}, "used a gradient");
    model_.optimizer_step().hand_out_gradients();
  }
  return turn;
}

void WatchedTensors::log(const watched_ops::Any& op, std::string words) {
  model_.log_scripted(wire::encode(op).bytes, std::move(words));
}

void WatchedTensors::write(Index index, bool is_gradient, const at::Tensor& whole) {
  const Parameter& parameter = table_.parameters[index];
  watched_ops::Store op{index, is_gradient,
                        whole.scalar_type() == table_.flats[parameter.flat].master_type};
  if (!model_.uneven_join().is_alone()) {
    const at::Tensor bytes = download(context_.rank_context, whole);
    op.checksum = hash_bytes({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  }
  const std::string subject =
      is_gradient ? gradient_of(parameter) : fmt::format("{:?}", parameter.info.name);
  const Turn turn = join("writing to " + subject, Urgency::write, op, /*settles=*/is_gradient);
  if (!turn.is_unanimous) op.source = turn.leader;
  log(op, fmt::format("wrote to {} values with checksum {:016x}", subject, op.checksum));
  store(op, whole);
}

void WatchedTensors::store(const watched_ops::Store& op, at::Tensor whole) {
  const at::NoGradGuard no_grad;
  const Parameter& parameter = table_.parameters[op.parameter];
  const FlatParameter& flat = table_.flats[parameter.flat];
  if (!whole.defined()) {
    whole = at::empty({parameter.range.count},
                      context_.on_device(op.is_exact ? flat.master_type : flat.compute_type));
  }
  if (op.source) context_.mesh.data.broadcast(whole, *op.source);
  if (!op.is_gradient) return model_.weights().merge(op.parameter, whole);
  // Clipping writes to the zeros of a parameter that no rank has used, which gives it no gradient.
  const bool has_gradient = model_.gradients().settled().undivided()[op.parameter].defined();
  if (!has_gradient && !whole.any().item<bool>()) return;
  const at::Tensor piece = table_.piece(parameter).in_parameter.of(whole);
  model_.optimizer_step().set_gradient(op.parameter,
                                       piece.to(model_.weights().master(parameter.flat).options(),
                                                /*non_blocking=*/false, /*copy=*/true));
}

void WatchedTensors::follow(const std::string& payload) {
  const auto op = wire::decode<watched_ops::Any>({.bytes = payload});
  if (const auto* gather = std::get_if<watched_ops::GatherGradient>(&op)) {
    gather_gradient(gather->parameter);
  } else if (const auto* written = std::get_if<watched_ops::Store>(&op)) {
    store(*written, {});
  } else if (const auto* cleared = std::get_if<watched_ops::ClearGradients>(&op)) {
    shows_all_ = false;
    for (const Index index : cleared->parameters) {
      model_.optimizer_step().reset_gradient(index, /*keeps_zeros=*/false);
      retire_gradient(index);
    }
  } else {
    model_.optimizer_step().hand_out_gradients();
  }
}

}  // namespace stretto::detail::inline strategies
