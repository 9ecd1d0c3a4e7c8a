#include "stretto/strategies/sharding/settled_gradients.hpp"

#include <algorithm>

namespace stretto::detail::inline strategies {

bool SettledGradients::is_empty() const {
  return std::ranges::none_of(pieces_, [](const at::Tensor& piece) { return piece.defined(); });
}

bool SettledGradients::is_open() const {
  return !is_empty() && std::ranges::any_of(counts_, [](double count) { return count > 0; });
}

void SettledGradients::add(std::vector<at::Tensor> sums, const std::function<double(double)>& total,
                           double scale, double squared_norm) {
  if (is_empty()) {
    pieces_ = std::move(sums);
    counts_.assign(counts_.size(), total(0));
    divisor_ = total(0) * scale;
    squared_norm_ = squared_norm;
    return;
  }
  pieces();
  for (Index index = 0; index < sums.size(); ++index) {
    const double before = std::exchange(counts_[index], total(counts_[index]));
    at::Tensor& own = pieces_[index];
    if (own.defined() && before > 0 && before != counts_[index]) own.mul_(before / counts_[index]);
    if (!sums[index].defined()) continue;
    sums[index].div_(counts_[index] * scale);
    own = own.defined() ? own.add_(sums[index]) : sums[index];
  }
}

const std::vector<at::Tensor>& SettledGradients::pieces() {
  squared_norm_.reset();
  if (const double divisor = std::exchange(divisor_, 1); divisor != 1) {
    for (const at::Tensor& piece : pieces_) {
      if (piece.defined()) piece.div_(divisor);
    }
  }
  return pieces_;
}

void SettledGradients::set(Index parameter, at::Tensor piece) {
  pieces();
  pieces_[parameter] = std::move(piece);
  spent_[parameter] = false;
}

void SettledGradients::reset(Index parameter, bool keeps_zeros) {
  const at::Tensor& piece = pieces()[parameter];
  set(parameter, keeps_zeros && piece.defined() ? piece.zero_() : at::Tensor());
  counts_[parameter] = 0;
}

void SettledGradients::spend(const std::vector<Index>& others) {
  counts_.assign(counts_.size(), 0);
  const std::vector<bool> before = std::exchange(spent_, std::vector(spent_.size(), true));
  for (const Index index : others) spent_[index] = before[index];
}

void SettledGradients::drop_spent() {
  for (Index index = 0; index < pieces_.size(); ++index) {
    if (spent_[index]) pieces_[index].reset();
  }
  spent_.assign(spent_.size(), false);
}

void SettledGradients::move_out() {
  for (at::Tensor& piece : pieces_) {
    if (piece.defined()) piece = piece.clone();
  }
}

void SettledGradients::clear() { *this = SettledGradients(pieces_.size()); }

}  // namespace stretto::detail::inline strategies
