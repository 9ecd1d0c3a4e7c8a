#include "stretto/strategies/tensor_parallel/sequence_check.hpp"

#include <atomic>

#include "stretto/runtime/error.hpp"
#include "stretto/strategies/tensor_parallel/transfers.hpp"
#include "stretto/tensors/gather_values.hpp"

namespace stretto::detail::inline strategies {
namespace {

// It counts for the whole process, since split_sequence knows no engine and may run on a loader's
// thread.
std::atomic<std::uint64_t> sequences_split = 0;

struct SequenceFacts {
  bool has_input = false;
  bool is_input_alike = false;
  bool has_ever_split = false;
  bool has_split_since = false;
};

}  // namespace

void SequenceCheck::count_split() { ++sequences_split; }

SequenceCheck::SequenceCheck(const Mesh& mesh) : mesh_(mesh), splits_before_(sequences_split) {}

void SequenceCheck::on_input(const EngineInterface& engine, const at::Tensor& input) {
  if (splits_by_input_) return;
  splits_by_input_ = sequences_split;
  is_input_alike_ = is_same_on_all_ranks(engine, input);
  if (mesh_.pipeline.size() == 1) conclude();
}

// Values alone prove nothing: the parts of a sequence may be equal, and dropout makes whole ones
// differ. They decide only if the splits came before the engine, and so may have been for another.
void SequenceCheck::conclude() {
  if (has_concluded_) return;
  const std::uint64_t splits = splits_by_input_.value_or(sequences_split);
  const SequenceFacts own{splits_by_input_.has_value(), is_input_alike_, splits > 0,
                          splits > splits_before_};
  bool has_ever_split = false;
  // Only the stages up to the first column layer count, since a row layer splits the sequence too.
  for (const SequenceFacts& stage : gather_values(mesh_.pipeline, own)) {
    has_ever_split |= stage.has_ever_split;
    has_concluded_ = stage.has_input || stage.has_split_since;
    if (!has_concluded_) continue;
    if (stage.has_split_since || (has_ever_split && !stage.is_input_alike)) return;
    break;
  }
  if (!has_concluded_) return;
  throw UsageError(
      "the tensor ranks split the sequence, but a column layer was given the whole of it: pass the "
      "model's input through split_sequence(engine.mesh().tensor, input), or begin with a "
      "stretto::Embedding");
}

}  // namespace stretto::detail::inline strategies
