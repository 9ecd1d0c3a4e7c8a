#include "stretto/tensors/communicator.hpp"

#include <algorithm>
#include <numeric>

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "stretto/tensors/collectives/reducer.hpp"
#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline tensors {
namespace {

/// Up to this size, a list is gathered in few steps and then copied. Above it, with no copy.
constexpr std::size_t most_bytes_gathered_flat = std::size_t{512} << 10;

std::string type_of(const at::Tensor& tensor) { return c10::toString(tensor.scalar_type()); }

/// For a call that only moves the elements.
DType moved_as(const at::Tensor& tensor) {
  return find_dtype(tensor.scalar_type()).value_or(DType::uint8);
}

at::Tensor rows_like(const at::Tensor& tensor, int count) {
  return at::empty({count, tensor.numel()}, tensor.options());
}

bool share_memory(const at::Tensor& one, const at::Tensor& other) {
  if (!one.is_alias_of(other) || !one.is_contiguous() || !other.is_contiguous()) return false;
  const auto start = [](const at::Tensor& each) { return each.storage_offset() * each.itemsize(); };
  return start(one) < start(other) + other.nbytes() && start(other) < start(one) + one.nbytes();
}

/// Whether `part` lies apart from `whole`, or is exactly its part number `index`.
bool is_apart_or_in_place(const at::Tensor& part, const at::Tensor& whole, Rank index) {
  return !share_memory(part, whole) ||
         part.storage_offset() == whole.storage_offset() + (index * part.numel());
}

/// The input, or a copy of it if the call would overwrite it. It may be exactly output number
/// `harmless`, which it only overwrites with itself.
at::Tensor apart_from(at::TensorList outputs, const at::Tensor& input, Rank harmless) {
  for (Rank index = 0; index < std::ssize(outputs); ++index) {
    const at::Tensor& output = outputs[index];
    const bool is_itself = index == harmless && input.storage_offset() == output.storage_offset();
    if (!is_itself && share_memory(input, output)) return input.clone();
  }
  return input;
}

void check_parts(at::TensorList parts, const at::Tensor& like, int count) {
  if (std::ssize(parts) != count) {
    throw UsageError(
        fmt::format("the call needs a list of {} tensors, not {}", count, parts.size()));
  }
  dense(like);
  for (const at::Tensor& part : parts) {
    if (dense(part).scalar_type() == like.scalar_type() && part.device() == like.device()) continue;
    throw UsageError(fmt::format("one call has {} on {}, and {} on {}", type_of(like),
                                 like.device().str(), type_of(part), part.device().str()));
  }
}

Rank index_in(const Group& group, Rank member) {
  return static_cast<Rank>(std::ranges::find(group.members, member) - group.members.begin());
}

Ready event_of(const Buffer& buffer) { return buffer.ready; }

}  // namespace

Communicator::Communicator(std::shared_ptr<RankContext> rank_context, Group group,
                           CallOptions options)
    : rank_context_(std::move(rank_context)),
      group_(std::move(group)),
      options_(std::move(options)),
      rank_(index_in(group_, rank_context_->runtime().position().rank)) {
  rank_context_->runtime().expect_common_fate(group_.members);
}

template <class Call>
Future<Ready> Communicator::submit(Call call) const {
  return rank_context_->submit([call = std::move(call), group = group_](Collectives& collectives) {
    return call(collectives, group);
  });
}

Work Communicator::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  const BelowAutograd below_autograd;
  const Reducer reducer(dense(tensor).scalar_type(), reduction, size());
  if (reducer.needs_all_values()) {
    const at::Tensor rows = rows_like(tensor, size());
    return noting(reducer).all_gather(rows, tensor).then({rows, tensor}, [=] {
      reducer.fold(rows, tensor);
    });
  }
  Work work(rank_context_);
  const at::Tensor values = reducer.encode(tensor);
  const Buffer buffer = work.update(values);
  if (reducer.needs_decoding())
    work.then({values, tensor}, [=] { reducer.decode(values, tensor); });
  return work.start(submit([=, options = noting(reducer).options_](auto& calls, auto& group) {
    return calls.all_reduce(group, buffer, reducer.dtype(), reducer.kernel(), options)
        .then(event_of);
  }));
}

Work Communicator::reduce(const at::Tensor& tensor, Reduction reduction, Rank root) const {
  const BelowAutograd below_autograd;
  const Reducer reducer(dense(tensor).scalar_type(), reduction, size());
  const bool is_root = root == rank_;
  if (reducer.needs_all_values()) {
    if (!is_root) return noting(reducer).gather({}, tensor, root);
    const at::Tensor rows = rows_like(tensor, size());
    return noting(reducer).gather(rows.unbind(), tensor, root).then({rows, tensor}, [=] {
      reducer.fold(rows, tensor);
    });
  }
  Work work(rank_context_);
  const at::Tensor values = reducer.encode(tensor);
  const Buffer buffer = is_root ? work.update(values) : work.read(values);
  if (is_root && reducer.needs_decoding()) {
    work.then({values, tensor}, [=] { reducer.decode(values, tensor); });
  }
  return work.start(
      submit([=, to = member(root), options = noting(reducer).options_](auto& calls, auto& group) {
        return calls.reduce(group, buffer, reducer.dtype(), reducer.kernel(), to, options)
            .then(event_of);
      }));
}

Work Communicator::broadcast(const at::Tensor& tensor, Rank root) const {
  const BelowAutograd below_autograd;
  Work work(rank_context_);
  const Buffer buffer = root == rank_ ? work.read(dense(tensor)) : work.write(dense(tensor));
  return work.start(submit([buffer, from = member(root), dtype = moved_as(tensor),
                            options = options_for(tensor)](auto& calls, auto& group) {
    return calls.broadcast(group, buffer, dtype, from, options).then(event_of);
  }));
}

Work Communicator::all_gather(const at::Tensor& whole, const at::Tensor& shard) const {
  const BelowAutograd below_autograd;
  check_whole(whole, shard);
  Work work(rank_context_);
  const Buffer input = work.read(is_apart_or_in_place(shard, whole, rank_) ? shard : shard.clone());
  return work.start(submit([input, output = work.write(whole), dtype = moved_as(shard),
                            options = options_for(shard)](auto& calls, auto& group) {
    return calls.all_gather(group, input, output, dtype, options).then(event_of);
  }));
}

Work Communicator::reduce_scatter(const at::Tensor& shard, const at::Tensor& whole,
                                  Reduction reduction) const {
  const BelowAutograd below_autograd;
  check_whole(whole, shard);
  const Reducer reducer(shard.scalar_type(), reduction, size());
  if (reducer.needs_all_values()) {
    const at::Tensor rows = rows_like(shard, size());
    return noting(reducer)
        .all_to_all(rows.unbind(), whole.reshape(rows.sizes()).unbind())
        .then({rows, shard}, [=] { reducer.fold(rows, shard); });
  }
  Work work(rank_context_);
  const Buffer input =
      work.read(reducer.encode(is_apart_or_in_place(shard, whole, rank_) ? whole : whole.clone()));
  const at::Tensor sum = reducer.room_for(shard);
  const Buffer output = work.write(sum);
  if (reducer.needs_decoding()) work.then({sum, shard}, [=] { reducer.decode(sum, shard); });
  return work.start(submit([=, options = noting(reducer).options_](auto& calls, auto& group) {
    return calls.reduce_scatter(group, input, output, reducer.dtype(), reducer.kernel(), options)
        .then(event_of);
  }));
}

Work Communicator::all_gather(at::TensorList parts, const at::Tensor& own) const {
  const BelowAutograd below_autograd;
  check_parts(parts, own, size());
  const bool is_even = std::ranges::all_of(
      parts, [&](const at::Tensor& part) { return part.numel() == own.numel(); });
  if (!is_even || (own.is_cpu() && own.nbytes() * size() > most_bytes_gathered_flat)) {
    return noting("all_gather").all_to_all(parts, std::vector(parts.size(), own.contiguous()));
  }
  const at::Tensor rows = rows_like(own, size());
  std::vector<at::Tensor> used = parts.vec();
  used.push_back(rows);
  return all_gather(rows, own).then(used, [rows, parts = parts.vec()] {
    for (int rank = 0; rank < std::ssize(parts); ++rank) {
      parts[rank].copy_(rows[rank].view(parts[rank].sizes()));
    }
  });
}

// The parts are padded to the size of the largest.
Work Communicator::reduce_scatter(const at::Tensor& own, at::TensorList parts,
                                  Reduction reduction) const {
  const BelowAutograd below_autograd;
  check_parts(parts, own, size());
  std::vector<std::int64_t> counts;
  for (const at::Tensor& part : parts) counts.push_back(part.numel());
  if (own.numel() != counts[rank_]) {
    throw UsageError(fmt::format("rank {} has room for {} elements, and its part has {}", rank_,
                                 own.numel(), counts[rank_]));
  }
  const auto [least, most] = std::ranges::minmax(counts);
  const at::Tensor rows = at::empty({size(), most}, own.options());
  if (least < most) rows.zero_();
  for (int rank = 0; rank < size(); ++rank) {
    rows[rank].narrow(0, 0, counts[rank]).view(parts[rank].sizes()).copy_(parts[rank]);
  }
  if (least == most) return reduce_scatter(own, rows, reduction);
  const at::Tensor padded = rows[rank_];
  return noting(fmt::format("parts of {}", counts))
      .reduce_scatter(padded, rows, reduction)
      .then({padded, own}, [=] { own.copy_(padded.narrow(0, 0, own.numel()).view(own.sizes())); });
}

Work Communicator::gather(at::TensorList parts, const at::Tensor& own, Rank root) const {
  const BelowAutograd below_autograd;
  check_equal_parts(parts, own, root);
  Work work(rank_context_);
  const Buffer input = work.read(apart_from(parts, own, rank_));
  std::vector<Buffer> outputs;
  for (const at::Tensor& part : parts) outputs.push_back(work.write(part));
  return work.start(submit([input, outputs, to = member(root), dtype = moved_as(own),
                            options = options_for(own)](auto& calls, auto& group) {
    return calls.gather(group, input, outputs, dtype, to, options);
  }));
}

Work Communicator::scatter(const at::Tensor& own, at::TensorList parts, Rank root) const {
  const BelowAutograd below_autograd;
  check_equal_parts(parts, own, root);
  Work work(rank_context_);
  std::vector<Buffer> inputs;
  for (const at::Tensor& part : parts) {
    inputs.push_back(work.read(apart_from(own, part, std::ssize(inputs) == rank_ ? 0 : -1)));
  }
  return work.start(
      submit([inputs, output = work.write(own), from = member(root), dtype = moved_as(own),
              options = options_for(own)](auto& calls, auto& group) {
        return calls.scatter(group, inputs, output, dtype, from, options);
      }));
}

Work Communicator::all_to_all(at::TensorList outputs, at::TensorList inputs) const {
  const BelowAutograd below_autograd;
  const at::Tensor like = inputs.empty() ? at::Tensor() : inputs.front();
  check_parts(inputs, like, size());
  check_parts(outputs, like, size());
  if (inputs[rank_].numel() != outputs[rank_].numel()) {
    throw UsageError(fmt::format("rank {} sends itself {} elements, and expects {}", rank_,
                                 inputs[rank_].numel(), outputs[rank_].numel()));
  }
  Work work(rank_context_);
  std::vector<Buffer> sends;
  std::vector<Buffer> receives;
  for (Rank rank = 0; rank < size(); ++rank) {
    // Where it sends itself the same tensor, its own output gets no new values.
    const bool may_be_own = inputs[rank].is_same(inputs[rank_]);
    sends.push_back(work.read(apart_from(outputs, inputs[rank], may_be_own ? rank_ : -1)));
    receives.push_back(work.write(outputs[rank]));
  }
  return work.start(submit(
      [sends, receives, options = options_for(like, /*has_dtype=*/false)](
          auto& calls, auto& group) { return calls.all_to_all(group, sends, receives, options); }));
}

Work Communicator::barrier() const {
  return Work(rank_context_).start(submit([options = options_](auto& calls, auto& group) {
    return calls.barrier(group, options).then([] { return Ready(); });
  }));
}

Work Communicator::send(const at::Tensor& tensor, Rank to, int tag) const {
  if (!dense(tensor).is_cpu()) return pair_with(to).exchange({{to > rank_ ? 1 : 0, tensor}}, {});
  const BelowAutograd below_autograd;
  Work work(rank_context_);
  const TaggedMessage message{peer(to),        work.read(tensor), tag,
                              type_of(tensor), work.awaited(),    options_.timeout};
  return work.start(submit([message](auto& calls, auto& group) {
    return calls.send(group, message).then([] { return Ready(); });
  }));
}

Work Communicator::receive(const at::Tensor& tensor, std::optional<Rank> from, int tag) const {
  if (!dense(tensor).is_cpu()) {
    if (!from) throw UsageError("a receive into a GPU tensor must name its sender");
    return pair_with(*from).exchange({}, {{*from > rank_ ? 1 : 0, tensor}}).from([=] {
      return *from;
    });
  }
  const BelowAutograd below_autograd;
  Work work(rank_context_);
  const TaggedMessage message{from ? std::optional(peer(*from)) : std::nullopt,
                              work.write(tensor),
                              tag,
                              type_of(tensor),
                              work.awaited(),
                              options_.timeout};
  const Future<Rank> sender = rank_context_->submit([message, group = group_](Collectives& calls) {
    const Future<Rank> member = calls.receive(group, message);
    return member.then([group](Rank found) { return index_in(group, found); });
  });
  return work.start(sender.then([](Rank /*rank*/) { return Ready(); })).from([sender] {
    return sender.get();
  });
}

Work Communicator::exchange(const std::vector<TensorTransfer>& sends,
                            const std::vector<TensorTransfer>& receives) const {
  const BelowAutograd below_autograd;
  Work work(rank_context_);
  std::vector<Transfer> outgoing;
  std::vector<Transfer> incoming;
  outgoing.reserve(sends.size());
  incoming.reserve(receives.size());
  for (const auto& [to, tensor] : sends) outgoing.push_back({peer(to), work.read(dense(tensor))});
  for (const auto& [from, tensor] : receives) {
    incoming.push_back({peer(from), work.write(dense(tensor))});
  }
  return work.start(submit([outgoing, incoming, options = options_](auto& calls, auto& group) {
    return calls.exchange(group, outgoing, incoming, options).then([](const Exchanged& done) {
      return done.ready;
    });
  }));
}

Rank Communicator::member(Rank rank) const {
  if (rank < 0 || rank >= size()) {
    throw UsageError(fmt::format("there is no rank {} in a group of {}", rank, size()));
  }
  return group_.members[rank];
}

Rank Communicator::peer(Rank rank) const {
  if (rank == rank_) throw UsageError(fmt::format("rank {} cannot be its own peer", rank));
  return member(rank);
}

// On a GPU it has a stream of its own, so that messages to different ranks wait for no other.
Communicator Communicator::pair_with(Rank rank) const {
  const Rank other = peer(rank);
  const Rank own = member(rank_);
  return {rank_context_, rank > rank_ ? pair_in(group_, own, other) : pair_in(group_, other, own),
          options_};
}

Communicator Communicator::noting(std::string_view note) const {
  Communicator noted = *this;
  std::string& label = noted.options_.label;
  if (!note.empty()) label += fmt::format("{}{}", label.empty() ? "" : ", ", note);
  return noted;
}

Communicator Communicator::noting(const Reducer& reducer) const { return noting(reducer.note()); }

CallOptions Communicator::options_for(const at::Tensor& tensor, bool has_dtype) const {
  if (has_dtype && find_dtype(tensor.scalar_type())) return options_;
  return noting(type_of(tensor)).options_;
}

void Communicator::check_whole(const at::Tensor& whole, const at::Tensor& shard) const {
  check_parts(whole, shard, 1);
  if (whole.numel() != size() * shard.numel()) {
    throw UsageError(fmt::format("the whole has {} elements, which is not {} shards of {}",
                                 whole.numel(), size(), shard.numel()));
  }
}

void Communicator::check_equal_parts(at::TensorList parts, const at::Tensor& own, Rank root) const {
  check_parts(parts, own, root == rank_ ? size() : 0);
  for (const at::Tensor& part : parts) {
    if (part.numel() == own.numel()) continue;
    throw UsageError(
        fmt::format("a part has {} elements, and each rank has {}", part.numel(), own.numel()));
  }
}

const at::Tensor& dense(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    throw UsageError("a collective takes a tensor that is defined and dense");
  }
  if (tensor.key_set().has(c10::DispatchKey::Python)) {
    throw UsageError("this collective takes a plain tensor: give it a clone of a sharded one");
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): callers use it at once.
}

std::vector<at::Tensor> split_rows(const at::Tensor& tensor, at::IntArrayRef counts, int ranks) {
  const std::int64_t rows = dense(tensor).dim() == 0 ? 0 : tensor.size(0);
  const std::vector<std::int64_t> runs =
      counts.empty() ? std::vector(ranks, rows / ranks) : counts.vec();
  if (tensor.dim() == 0 || std::ssize(runs) != ranks || std::ranges::min(runs) < 0 ||
      std::reduce(runs.begin(), runs.end()) != rows) {
    throw UsageError(
        fmt::format("a tensor of shape {} cannot be cut into {} for {} ranks", tensor.sizes().vec(),
                    counts.empty() ? "equal parts" : fmt::format("{} rows", runs), ranks));
  }
  const BelowAutograd below_autograd;
  return tensor.split_with_sizes(runs);
}

}  // namespace stretto::detail::inline tensors
