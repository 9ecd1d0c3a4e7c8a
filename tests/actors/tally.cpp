#include "tests/actors/tally.hpp"

#include <numeric>

namespace stretto::detail {
namespace {

using Cells = std::vector<std::int64_t>;

constexpr std::int64_t modulus = 1'000'000'007;

Cells first_cells(std::size_t count) {
  Cells cells(count);
  std::iota(cells.begin(), cells.end(), 1);
  return cells;
}

std::int64_t sum_of(const Cells& cells) { return std::reduce(cells.begin(), cells.end()); }

void mix(Cells& cells, std::int64_t sum) {
  for (std::int64_t& cell : cells) cell = ((cell * 31) + sum) % modulus;
}

std::ptrdiff_t range_start(std::size_t cells, int part, int parts) {
  return static_cast<std::ptrdiff_t>(cells) * part / parts;
}

}  // namespace

Tally::Tally(Collectives& collectives, const RankPosition& position, std::size_t cells)
    : collectives_(collectives),
      placement_(position),
      group_{std::vector<Rank>(position.size)},
      cells_(cells),
      own_(own_range(first_cells(cells))) {
  std::iota(group_.members.begin(), group_.members.end(), 0);
}

Cells Tally::own_range(const Cells& all) const {
  return {all.begin() + range_start(cells_, placement_.rank, placement_.size),
          all.begin() + range_start(cells_, placement_.rank + 1, placement_.size)};
}

Future<Cells> Tally::reduce(const Cells& own, Reduction reduction) {
  const Buffer buffer = Buffer::copy_of(std::as_bytes(std::span(own)));
  return collectives_.all_reduce(group_, buffer, DType::int64, reduction, {})
      .then([](const Buffer& result) {
        return Cells(result.as<std::int64_t>().begin(), result.as<std::int64_t>().end());
      });
}

Future<int> Tally::advance(int vote) {
  Cells numbers(1 + placement_.size);
  numbers[0] = sum_of(own_);
  numbers[1 + placement_.rank] = vote;
  numbers = co_await reduce(numbers, Reduction::sum);
  mix(own_, numbers[0]);
  ++step_;
  co_return static_cast<int>(*std::max_element(numbers.begin() + 1, numbers.end()));
}

Future<bool> Tally::save(Snapshots& snapshots) {
  const std::optional<Buffer> file = co_await snapshots.begin(std::span(own_).size_bytes());
  if (!file) co_return false;
  std::ranges::copy(own_, file->as<std::int64_t>().begin());
  co_await snapshots.commit(step_);
  co_return true;
}

Future<> Tally::restore(Snapshots& snapshots) {
  const std::optional<Snapshot> snapshot = co_await snapshots.recover();
  if (!snapshot) co_return;
  Cells all(cells_);
  for (const auto& [number, file] : snapshot->here) {
    std::ranges::copy(file.as<std::int64_t>(),
                      all.begin() + range_start(cells_, number, snapshot->files));
  }
  own_ = own_range(co_await reduce(all, Reduction::max));
  step_ = snapshot->step;
}

Future<bool> Tally::is_right() {
  Cells expected = first_cells(cells_);
  for (std::int64_t step = 0; step < step_; ++step) mix(expected, sum_of(expected));
  const Cells root_cause{own_ == own_range(expected) ? 1 : 0};
  co_return (co_await reduce(root_cause, Reduction::min))[0] == 1;
}

}  // namespace stretto::detail
