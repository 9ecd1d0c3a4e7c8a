#include "stretto/tensors/backend/call_order.hpp"

#include <algorithm>
#include <limits>

#include <ATen/EmptyTensor.h>

namespace stretto::detail::inline tensors {
namespace {

void finish(const std::vector<Work>& works) {
  for (const Work& work : works) {
    work.wait_for(Duration::max());
    if (!work.ready().error()) work.wait();
  }
}

}  // namespace

std::vector<CallOrder::Extent> CallOrder::extents_of(at::TensorList inputs,
                                                     at::TensorList outputs) {
  std::vector<Extent> extents;
  for (const auto& [tensors, is_written] : {std::pair(inputs, false), {outputs, true}}) {
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.numel() == 0) continue;
      const auto begin = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
      const std::size_t bytes =
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
      extents.push_back({begin, begin + bytes, is_written});
    }
  }
  return extents;
}

void CallOrder::make_way_for(at::TensorList inputs, at::TensorList outputs) {
  drop_ended();
  std::unique_lock lock(mutex_);
  if (calls_.empty()) return;
  const std::vector<Extent> wanted = extents_of(inputs, outputs);
  const auto is_in_the_way = [&wanted](const Extent& held) {
    return std::ranges::any_of(wanted, [&held](const Extent& each) {
      return (each.is_written || held.is_written) && each.begin < held.end && held.begin < each.end;
    });
  };
  const auto last = std::ranges::find_if(calls_.rbegin(), calls_.rend(), [&](const auto& call) {
    return std::ranges::any_of(call->extents, is_in_the_way);
  });
  if (last == calls_.rend()) return;
  const std::uint64_t number = (*last)->number;
  lock.unlock();
  finish_before(number + 1);
}

std::uint64_t CallOrder::add(std::vector<Work> works, at::TensorList inputs,
                             at::TensorList outputs) {
  const std::scoped_lock lock(mutex_);
  if (works.empty()) return ++made_;
  calls_.push_back(
      std::make_shared<const Call>(Call{++made_, std::move(works), extents_of(inputs, outputs)}));
  return made_;
}

void CallOrder::finish_before(std::uint64_t number) {
  std::vector<std::shared_ptr<const Call>> earlier;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& call : calls_) {
      if (call->number >= number) break;
      earlier.push_back(call);
    }
  }
  for (const auto& call : earlier) finish(call->works);
  drop_ended();
}

void CallOrder::finish_all() {
  finish_before(std::numeric_limits<std::uint64_t>::max());
  std::deque<std::shared_ptr<const Call>> dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(calls_);
}

void CallOrder::drop_ended() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (calls_.empty()) return;
    const std::shared_ptr<const Call> oldest = calls_.front();
    lock.unlock();
    if (!std::ranges::all_of(oldest->works, &Work::has_ended)) return;
    finish(oldest->works);
    // On a GPU, finishing may have given the stream more to do.
    if (!std::ranges::all_of(oldest->works, &Work::has_ended)) return;
    const std::scoped_lock again(mutex_);
    if (!calls_.empty() && calls_.front() == oldest) calls_.pop_front();
  }
}

}  // namespace stretto::detail::inline tensors
