// Makes batches on worker threads while the model computes, and hands them over in order.
//
//   for (auto& batch : stretto::Loader(sampler.batches({.epoch = epoch}), load)) { ... }
#pragma once

#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "stretto/training/prefetcher.hpp"

namespace stretto {

struct LoaderOptions {
  /// With more than one, `load` is called from several threads at once.
  int workers = 1;
  /// The most batches that are loaded or loading, beside the one in use. At least `workers`.
  int prefetch = 2 * workers;
};

/// One pass over `load(item)` for each of some items, read by one thread. What `load` throws is
/// thrown to that thread, in place of that batch. Destroying a loader waits for the loads that are
/// running, and starts no more.
template <class Batch>
class Loader {
 public:
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch& operator*() const { return *static_cast<Batch*>(batch_.get()); }
    Iterator& operator++() {
      batch_.reset();  // First, so that it is gone before another load starts.
      batch_ = prefetcher_->take();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch_; }

   private:
    friend Loader;
    explicit Iterator(detail::Prefetcher& prefetcher)
        : prefetcher_(&prefetcher), batch_(prefetcher.take()) {}

    detail::Prefetcher* prefetcher_;
    detail::Prefetcher::Result batch_;
  };

  /// Loading starts at once.
  template <class Item, class Load>
  Loader(std::vector<Item> items, Load load, const LoaderOptions& options = {}) {
    const std::size_t count = items.size();
    auto load_at = [items = std::move(items), load = std::move(load)](std::size_t index) {
      return std::make_shared<Batch>(std::invoke(load, items[index]));
    };
    prefetcher_ = std::make_unique<detail::Prefetcher>(count, std::move(load_at), options.workers,
                                                       options.prefetch);
  }

  /// Takes the first batch that no loop has had yet.
  Iterator begin() { return Iterator(*prefetcher_); }
  std::default_sentinel_t end() const { return {}; }

 private:
  std::unique_ptr<detail::Prefetcher> prefetcher_;
};

template <class Item, class Load>
Loader(std::vector<Item>, Load, LoaderOptions = {})
    -> Loader<std::decay_t<std::invoke_result_t<const Load&, const Item&>>>;

}  // namespace stretto
