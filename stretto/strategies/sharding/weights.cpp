#include "stretto/strategies/sharding/weights.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include "stretto/strategies/sharding/narrow_wire.hpp"
#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {
namespace {

void copy_where_different(const at::Tensor& master, const at::Tensor& rounded) {
  const at::Tensor seen = rounded.to(master.device());
  master.copy_(at::where(seen == master.to(seen.scalar_type()), master, seen));
}

bool lies_in_shards(const FlatParameter& flat) {
  return flat.groups->shards_parameters && flat.unit != root_unit;
}

}  // namespace

Weights::~Weights() {
  for (Index unit = 0; unit < unshard_counts_.size(); ++unit) {
    if (is_sharded(unit)) forbid_access(unit);
  }
}

void Weights::shard_new_parameters() {
  const ParameterTable& table = context_.table;
  gather_bytes_.resize(table.units.size());
  sharded_flats_.resize(table.units.size());
  // One buffer for all. Freed ones would stay in malloc's heap between the shards, or until this
  // call returns with Python, and so add up to the whole model.
  at::Tensor scratch;
  while (flats_.size() < table.flats.size()) shard_flat(flats_.size(), scratch);
  unshard_counts_.resize(table.units.size());
  all_gathers_.resize(table.units.size());
}

void Weights::shard_flat(Index index, at::Tensor& scratch) {
  const FlatParameter& flat = context_.table.flats[index];
  const auto options = context_.on_device(flat.compute_type);
  const std::size_t bytes = flat.count * c10::elementSize(flat.compute_type);
  Memory& memory = flats_.emplace_back();
  if (lies_in_shards(flat)) {
    sharded_flats_[flat.unit].push_back(index);
    memory.storage = storage_without_memory(bytes, options.device());
    memory.shard = at::zeros({flat.shard.count}, options);
    memory.gather_offset_bytes = gather_bytes_[flat.unit];
    gather_bytes_[flat.unit] += bytes;
    if (flat.groups->wire == Wire::int8 && at::isFloatingType(flat.compute_type)) {
      memory.packed =
          at::empty({packed_bytes(Wire::int8, flat.shard.count)}, context_.on_device(at::kByte));
      memory.packed_offset_bytes = gather_bytes_[flat.unit];
      // Rounded up, so that the next flat stays aligned.
      gather_bytes_[flat.unit] += (packed_bytes(Wire::int8, flat.count) + 63) / 64 * 64;
    }
  } else {
    memory.whole = at::zeros({flat.count}, options);
    memory.storage = memory.whole.storage();
    memory.shard = flat.shard.of(memory.whole);
  }
  const bool is_offloaded = context_.options.offload && flat.trainable;
  memory.master = is_offloaded
                      ? context_.make_optimizer_tensor(flat.shard.count, flat.master_type).zero_()
                      : memory.shard.to(flat.master_type);

  for (const Index member : flat.parameters) {
    const Parameter& parameter = context_.table.parameters[member];
    if (parameter.source) {
      store(parameter,
            broadcast_share(parameter, parameter.handles.front(), *parameter.source, scratch));
    }
    bind(member);
  }
  memory.shard.copy_(memory.master);
  repack(memory);
}

void Weights::repack(const Memory& memory) {
  if (memory.packed.defined()) pack(Wire::int8, memory.shard, memory.packed);
}

// This rank's own shard is rounded too, so that all ranks compute with the same weights.
void Weights::unpack_gathered(Index flat, const Buffer& unit) const {
  const Memory& memory = flats_[flat];
  for (int shard = 0; shard < context_.table.flats[flat].groups->shards(); ++shard) {
    const auto part = [&](std::size_t offset_bytes, const at::Tensor& like) {
      return as_tensor(unit.slice(offset_bytes + (shard * like.nbytes()), like.nbytes()),
                       like.options());
    };
    unpack(Wire::int8, part(memory.packed_offset_bytes, memory.packed),
           part(memory.gather_offset_bytes, memory.shard), /*overwrites=*/true);
  }
}

void Weights::bind(Index index) {
  const Parameter& parameter = context_.table.parameters[index];
  views_.resize(context_.table.parameters.size());
  views_[index] =
      at::empty({0}, context_.on_device(context_.table.flats[parameter.flat].compute_type))
          .set_(flats_[parameter.flat].storage, parameter.range.begin, parameter.shape);
  for (const at::Tensor& handle : parameter.handles) {
    handle.mutable_grad().reset();
    handle.set_data(view_of(index));
    reset_version(handle);
  }
}

void Weights::finalize(const std::string& server_name) {
  for (Index index = 0; index < context_.table.parameters.size(); ++index) {
    if (context_.table.parameters[index].handles.size() > 1) bind(index);
  }
  serve(server_name);
  for (Index unit = 0; unit < unshard_counts_.size(); ++unit) {
    if (is_sharded(unit)) forbid_access(unit);
  }
}

// Broadcasts the value that `source` has, and returns this tensor rank's share of it, flattened.
// `whole` is read only on `source`. The result may lie in `scratch`, which grows as needed.
at::Tensor Weights::broadcast_share(const Parameter& parameter, const at::Tensor& whole,
                                    StagePlace source, at::Tensor& scratch) const {
  const auto options = context_.on_device(context_.table.flats[parameter.flat].master_type);
  const auto& [data, pipeline, tensor] = context_.mesh;
  const bool is_in_row = data.rank() == source.data;
  const TensorPlace experts = context_.table.groups_of(parameter).experts;
  std::vector<std::int64_t> of_all_experts = parameter.shape;
  if (parameter.is_expert) of_all_experts.front() *= experts.size;
  const at::IntArrayRef shape = is_in_row ? parameter.info.shape : of_all_experts;
  const std::int64_t bytes =
      c10::multiply_integers(shape) * static_cast<std::int64_t>(options.dtype().itemsize());
  if (!scratch.defined() || scratch.numel() < bytes) {
    scratch = at::empty({bytes}, options.dtype(at::kByte));
  }
  at::Tensor value = scratch.narrow(0, 0, bytes).view(options.dtype().toScalarType()).view(shape);
  if (is_in_row) {
    if (tensor.rank() == source.tensor) value.copy_(whole.detach());
    if (tensor.size() > 1) tensor.broadcast(value, source.tensor);
    if (parameter.shard_spec)
      value = parameter.shard_spec->view_of(value, context_.table.place).contiguous();
  }
  data.broadcast(value.view(of_all_experts), source.data);
  return experts.share_of(value.numel()).of(value.view(-1));
}

void Weights::store(const Parameter& parameter, const at::Tensor& value) {
  const Memory& memory = flats_[parameter.flat];
  const Piece piece = context_.table.piece(parameter);
  piece.in_shard.of(memory.master).copy_(piece.in_parameter.of(value));
  if (memory.whole.defined()) parameter.range.of(memory.whole).copy_(value);
}

std::vector<GatherPlan> Weights::gather_plans() const {
  std::vector<GatherPlan> plans(context_.table.units.size());
  for (Index unit = 0; unit < plans.size(); ++unit) {
    if (!is_sharded(unit)) continue;
    plans[unit].bytes = gather_bytes_[unit];
    for (const Index flat : sharded_flats(unit)) {
      const Memory& memory = flats_[flat];
      const bool is_packed = memory.packed.defined();
      plans[unit].parts.push_back(
          {{flat, context_.table.flats[flat].label, context_.table.flats[flat].groups->shard_group,
            context_.rank_context.to_buffer(is_packed ? memory.packed : memory.shard)},
           is_packed ? memory.packed_offset_bytes : memory.gather_offset_bytes});
    }
  }
  return plans;
}

void Weights::forbid_access(Index unit) {
  const UnitEntry& entry = context_.table.units[unit];
  for (const Index flat : sharded_flats(unit)) {
    detach_memory(
        flats_[flat].storage,
        fmt::format(
            "a sharded parameter of unit {:?} has no memory outside that unit's forward: use its "
            "clone(), or for torch::save the engine's copy_to",
            entry.name));
  }
}

void Weights::await_all_gather(Index unit) {
  for (const auto& gather : std::exchange(all_gathers_[unit], {}))
    context_.rank_context.wait_on_stream(gather);
}

void Weights::await_all_gathers() {
  for (Index unit = 0; unit < all_gathers_.size(); ++unit) await_all_gather(unit);
}

void Weights::await_idle() {
  await_all_gathers();
  if (context_.data_groups.shards_parameters) context_.request_and_wait(AwaitGathers{});
}

void Weights::gather_eagerly() {
  gathers_lazily_ = false;
  await_all_gathers();
}

void Weights::unshard(Index unit, Phase phase) {
  if (!is_sharded(unit)) return;
  const auto [buffer, is_new] =
      context_.request_and_wait(AcquireUnit{unit, phase}, FaultPoint::gather);
  // If the rank fails, the actor drops its buffers while the unit may still be computing. So the
  // storage holds the buffer too.
  for (const Index flat : sharded_flats(unit)) {
    const Memory& memory = flats_[flat];
    if (is_new && memory.packed.defined()) unpack_gathered(flat, buffer);
    attach_memory(memory.storage, buffer.data + memory.gather_offset_bytes, buffer.owner);
  }
  ++unshard_counts_[unit];
}

void Weights::reshard(Index unit) {
  if (!is_sharded(unit)) return;
  if (--unshard_counts_[unit] == 0) attach_pinned(unit);
  context_.actor.send(ReleaseUnit{unit, context_.rank_context.record_event()});
}

void Weights::unshard_alone(Index unit) {
  if (!is_sharded(unit)) return;
  pin(unit);
  ++unshard_counts_[unit];
}

void Weights::reshard_alone(Index unit, bool keeps) {
  if (is_sharded(unit) && --unshard_counts_[unit] == 0 && !keeps) unpin(unit);
}

void Weights::serve(const std::string& actor_name) {
  const ParameterTable& table = context_.table;
  server_.emplace(context_, actor_name);
  if (!server_->has_readers()) return;
  ShardServer::Key key = 0;
  for (const Parameter& parameter : table.parameters) {
    server_->publish(key++, table.piece(parameter).in_shard.of(master(parameter.flat)));
  }
  for (const Memory& memory : flats_) server_->publish(key++, memory.shard);
}

at::Tensor Weights::fetch(Index index) const {
  const ParameterTable& table = context_.table;
  const Parameter& parameter = table.parameters[index];
  context_.wait_for_last_stream();
  return server().fetch(index, table.piece(parameter).in_shard.of(master(parameter.flat)),
                        table.groups_of(parameter), table.piece_counts(parameter));
}

bool Weights::pin(Index unit) {
  const std::vector<Index>& flats = sharded_flats(unit);
  if (flats.empty() || flats_[flats.front()].pinned.defined()) return false;
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> wholes;
  wholes.reserve(flats.size());
  for (const Index flat : flats) {
    const at::Tensor& shard = flats_[flat].shard;
    const DataGroups& groups = *context_.table.flats[flat].groups;
    wholes.push_back(server().fetch(context_.table.parameters.size() + flat, shard, groups,
                                    std::vector(groups.shards(), shard.numel())));
  }
  for (Index place = 0; place < flats.size(); ++place) flats_[flats[place]].pinned = wholes[place];
  if (!is_unsharded(unit)) attach_pinned(unit);
  return true;
}

void Weights::unpin(Index unit) {
  if (!is_sharded(unit)) return;
  bool was_pinned = false;
  for (const Index flat : sharded_flats(unit)) {
    was_pinned = std::exchange(flats_[flat].pinned, {}).defined();
  }
  if (was_pinned && !is_unsharded(unit)) forbid_access(unit);
}

void Weights::unpin_all() {
  for (Index unit = 0; unit < unshard_counts_.size(); ++unit) unpin(unit);
}

// If the unit is not pinned, it is left with no memory.
void Weights::attach_pinned(Index unit) {
  for (const Index flat : sharded_flats(unit)) {
    if (!flats_[flat].pinned.defined()) return forbid_access(unit);
    const Buffer buffer = as_buffer(flats_[flat].pinned);
    attach_memory(flats_[flat].storage, buffer.data, buffer.owner);
  }
}

void Weights::absorb_writes() const {
  for (Index flat = 0; flat < flats_.size(); ++flat) absorb_writes(flat);
}

// A program that gathers lazily has no way to its parameters.
void Weights::absorb_writes(Index flat) const {
  const Memory& memory = flats_[flat];
  if (gathers_lazily_ || !absorbs_ || !memory.whole.defined() ||
      memory.shard.is_same(memory.master)) {
    return;
  }
  copy_where_different(memory.master, memory.shard);
}

void Weights::await_readers() {
  context_.wait_for_last_stream();
  for (const auto& reader : std::exchange(readers_, {})) reader.wait_for(Duration::max());
  if (std::exchange(is_uploading_, false)) context_.synchronize();
  await_all_gathers();
}

void Weights::begin_change() {
  await_readers();
  unpin_all();
  if (context_.data_groups.shards_parameters) context_.request_and_wait(ShardsWillChange{});
}

void Weights::all_gather(Index flat) {
  const Memory& memory = flats_[flat];
  if (!memory.shard.is_same(memory.master))
    memory.shard.copy_(memory.master, /*non_blocking=*/true);
  repack(memory);
  is_uploading_ |= memory.shard.device() != memory.master.device();
  const FlatParameter& entry = context_.table.flats[flat];
  if (!memory.whole.defined() || entry.groups->shards() == 1) return;
  RankContext& rank_context = context_.rank_context;
  all_gathers_[entry.unit].push_back(context_.request(AllGatherShards{
      {flat, entry.label, entry.groups->shard_group, rank_context.to_buffer(memory.shard),
       rank_context.to_buffer(memory.whole)}}));
  context_.reach(FaultPoint::gather);
}

void Weights::all_gather_update(Index flat) {
  all_gather(flat);
  const ParameterTable& table = context_.table;
  const Index unit = table.flats[flat].unit;
  const auto is_to_come = [&](Index other) { return other > flat && table.flats[other].trainable; };
  if (is_sharded(unit) && std::ranges::none_of(table.units[unit].flats, is_to_come)) {
    context_.actor.send(ShardsChanged{context_.rank_context.record_event(), unit});
    context_.await_launches();
  }
}

void Weights::show_to_strategy(std::int64_t step) {
  AfterUpdate request{step};
  for (const Memory& memory : flats_) {
    request.masters.push_back(context_.rank_context.to_buffer(memory.master));
  }
  context_.request_and_wait(std::move(request));
}

// The program may read the root unit's parameters at any time, so their all-gathers are always
// awaited.
void Weights::end_change(Reach reach) {
  if (server().has_readers()) server_.value().end_change(reach);
  if (context_.data_groups.shards_parameters)
    context_.actor.send(ShardsChanged{context_.rank_context.record_event()});
  gathers_lazily_ ? await_all_gather(root_unit) : await_all_gathers();
}

at::Tensor Weights::gather(Index index, const at::Tensor& own) const {
  const Parameter& parameter = context_.table.parameters[index];
  const DataGroups& groups = context_.table.groups_of(parameter);
  const at::Tensor value = at::zeros({parameter.range.count * groups.experts.size},
                                     context_.on_device(own.scalar_type()));
  // No shard group need have all experts.
  if (!parameter.is_expert || groups.is_first_replica) {
    const at::Tensor held = groups.experts.share_of(value.numel()).of(value);
    context_.table.piece(parameter).in_parameter.of(held).copy_(own);
  }
  merge_bytes(parameter.is_expert ? context_.data_groups.everyone : groups.shard_group, value,
              parameter.info.name);
  std::vector<std::int64_t> shape = parameter.shape;
  if (parameter.is_expert) shape.front() = parameter.info.shape.front();
  return value.view(shape);
}

at::Tensor Weights::read(Index index) const {
  const Parameter& parameter = context_.table.parameters[index];
  absorb_writes(parameter.flat);
  at::Tensor value =
      gather(index, context_.table.piece(parameter).in_shard.of(master(parameter.flat)));
  if (!parameter.shard_spec) return value;

  const at::Tensor whole = at::zeros(parameter.info.shape, value.options());
  const at::Tensor share = parameter.shard_spec->view_of(whole, context_.table.place);
  share.copy_(value.view_as(share));
  merge_bytes(WorldAccess::members(context_.mesh.tensor), whole, parameter.info.name);
  return whole;
}

// Each byte is zero on all ranks but one, so a sum of bytes is exact for every type.
void Weights::merge_bytes(const std::vector<Rank>& ranks, const at::Tensor& value,
                          const std::string& label) const {
  RankContext& rank_context = context_.rank_context;
  rank_context.wait_on_stream(
      rank_context.submit([group = Group{ranks}, bytes = rank_context.to_buffer(value),
                           label](Collectives& collectives) {
        return collectives.all_reduce(group, bytes, DType::uint8, Reduction::sum, {.label = label});
      }));
}

void Weights::write(Index index, const at::Tensor& value) {
  const Parameter& parameter = context_.table.parameters[index];
  at::Tensor scratch;
  const at::Tensor agreed = broadcast_share(parameter, value, StagePlace{}, scratch);
  begin_change();
  store(parameter, agreed);
  const Memory& memory = flats_[parameter.flat];
  const Piece piece = context_.table.piece(parameter);
  piece.in_shard.of(memory.shard).copy_(piece.in_parameter.of(agreed));
  repack(memory);
  end_change();
}

void Weights::merge(Index index, const at::Tensor& seen) {
  const Parameter& parameter = context_.table.parameters[index];
  const Memory& memory = flats_[parameter.flat];
  const Piece piece = context_.table.piece(parameter);
  begin_change();
  copy_where_different(piece.in_shard.of(memory.master), piece.in_parameter.of(seen));
  piece.in_shard.of(memory.shard).copy_(piece.in_parameter.of(seen));
  repack(memory);
  if (memory.whole.defined()) parameter.range.of(memory.whole).copy_(seen);
  end_change();
}

}  // namespace stretto::detail::inline strategies
