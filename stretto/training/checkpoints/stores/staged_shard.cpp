#include "stretto/training/checkpoints/stores/staged_shard.hpp"

#include <c10/util/ScopeExit.h>

#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/training/formats/dtypes.hpp"

namespace stretto::detail::inline training {
namespace {

// Putting the widest element types first keeps every piece aligned in the file.
std::vector<StateTensor> widest_first(std::vector<StateTensor> tensors) {
  std::ranges::stable_sort(tensors, std::greater{},
                           [](auto& tensor) { return tensor.values.element_size(); });
  return tensors;
}

std::vector<StoredPiece> pieces_of(const std::vector<StateTensor>& tensors) {
  std::vector<StoredPiece> pieces;
  pieces.reserve(tensors.size());
  for (const StateTensor& tensor : tensors) {
    pieces.push_back({{tensor.name, safetensors_dtype(tensor.values.scalar_type()), tensor.shape},
                      tensor.slice.part(tensor.saved->begin, tensor.saved->count)});
  }
  return pieces;
}

}  // namespace

StagedShard::StagedShard(const World& world, const SavedState& state, std::int64_t step)
    : runtime_(WorldAccess::rank_context(world)->runtime()),
      step_(step),
      tensors_(widest_first(state.to_save(read_->future()))),
      reader_(world.device()),
      writer_(pieces_of(tensors_)) {}

void StagedShard::stage_in(const Buffer& file) {
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    StateTensor& tensor = tensors_[index];
    const StoredPiece& piece = writer_.pieces()[index];
    const at::Tensor place = as_tensor(file.slice(piece.offset_bytes, piece.bytes()), at::kByte);
    copies.emplace_back(tensor.saved->of(tensor.values).view(at::kByte), place);
    tensor.values = place;
    tensor.saved = {0, place.numel()};
  }
  reader_.read_into(copies);
  read_.reset();
}

ShardDigest StagedShard::write(FaultPoint point, const ShardWriter::Sink& sink) {
  const auto release = c10::make_scope_exit([this] { read_.reset(); });
  at::Tensor block;
  auto source = [&](std::size_t piece, std::uint64_t offset, std::size_t count) {
    const StateTensor& tensor = tensors_[piece];
    const Range range{static_cast<std::int64_t>(offset), static_cast<std::int64_t>(count)};
    block = reader_.read(range.of(tensor.saved->of(tensor.values).view(at::kByte)));
    return std::string_view(static_cast<const char*>(block.const_data_ptr()), count);
  };
  bool has_passed_halfway = false;
  return writer_.write(source, [&](std::uint64_t offset, std::string_view part) {
    const bool is_late = offset == 0 || offset >= bytes() / 2;
    if (is_late && !std::exchange(has_passed_halfway, true) &&
        runtime_.reach(point, step_).disk_full) {
      throw Error("cannot write: No space left on device (an injected fault)");
    }
    sink(offset, part);
  });
}

}  // namespace stretto::detail::inline training
