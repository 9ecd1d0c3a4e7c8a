#include "stretto/strategies/dealing/audit.hpp"

#include <algorithm>
#include <atomic>

namespace stretto::detail::inline strategies {
namespace {

/// Backward may run on another thread, to which LibTorch carries the observer.
std::atomic<std::uint64_t> torch_distributed_calls = 0;

std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& operation) {
  if (std::string_view(operation.name()).starts_with("c10d::")) ++torch_distributed_calls;
  return nullptr;
}

/// A NaN does not equal itself, but its bytes do.
at::Tensor bytes_of(const at::Tensor& tensor) {
  return tensor.detach().to(at::kCPU).contiguous().view(-1).view(at::kByte);
}

}  // namespace

std::string_view describe(Obstacle obstacle) {
  if (obstacle == Obstacle::draws) return "draws random numbers that do not follow its microbatch";
  return obstacle == Obstacle::changes_buffer ? "changes a buffer" : "calls a collective";
}

Audit::Audit(ShardedModel& model)
    : model_(model),
      generators_(model.context().rank_context.device()),
      observer_(at::addThreadLocalCallback(at::RecordFunctionCallback(observe))),
      calls_(collective_calls()) {
  for (const auto& [name, buffer] : model.scan().buffers) {
    buffers_.emplace_back(buffer, bytes_of(buffer).clone());
  }
}

Audit::~Audit() { at::removeCallback(observer_); }

std::uint64_t Audit::collective_calls() const {
  return torch_distributed_calls + model_.context().rank_context.programs_calls;
}

Obstacle Audit::finding() const {
  if (collective_calls() != calls_) return Obstacle::calls_collective;
  const auto is_kept = [](const auto& each) { return bytes_of(each.first).equal(each.second); };
  if (!std::ranges::all_of(buffers_, is_kept)) return Obstacle::changes_buffer;
  const auto are_alike = [](const auto& one, const auto& other) {
    return one.second.equal(other.second);
  };
  const RandomState now(model_.context().rank_context.device());
  return std::ranges::equal(generators_.states(), now.states(), are_alike) ? Obstacle::none
                                                                           : Obstacle::draws;
}

}  // namespace stretto::detail::inline strategies
