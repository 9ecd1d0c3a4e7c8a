// An unsharded copy of an engine's model, for other threads to run while training goes on.
//
//   stretto::Published<NetImpl> published([] { return Net().ptr(); });
//   published.publish(engine, engine.step().step);     // on the engine's thread
//
//   const auto [model, step] = published.latest();     // on any thread
//   y = model->forward(x);
//
// A fixed number of copies take turns, and one is written only while no reader holds it. So what a
// reader has never changes, and neither side waits for the other's work.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "stretto/runtime/error.hpp"
#include "stretto/strategies/engine.hpp"

namespace stretto {

template <class Model>
class Published {
 public:
  struct Copy {
    /// In evaluation mode, without gradients, and shared with other readers. It stays as it is for
    /// as long as this pointer is held.
    std::shared_ptr<Model> model;
    std::int64_t step = 0;
  };

  /// Calls `make` now, `copies` times. Each call builds a new model with the engine's names, on the
  /// device and in the type that readers want.
  explicit Published(const std::function<std::shared_ptr<Model>()>& make, int copies = 2) {
    if (copies < 2) throw UsageError("Published needs 2 copies or more: one to read, one to write");
    for (int made = 0; made < copies; ++made) {
      const auto& model = pool_->spare.emplace_back(make());
      if (!model || model.use_count() > 1) {
        throw UsageError("Published needs a function that builds a new model on each call");
      }
      model->eval();
      for (const at::Tensor& parameter : model->parameters()) parameter.set_requires_grad(false);
    }
  }
  Published(const Published&) = delete;
  Published& operator=(const Published&) = delete;

  /// Every rank of the engine calls it. If this rank's readers hold all the older copies, it
  /// returns false, and latest() stays as it was here.
  bool publish(Engine& engine, std::int64_t step) {
    Copy next{borrow(), step};
    if (!next.model) {
      // Other ranks need this one's shards all the same.
      for (const auto& name : latest_.model->named_parameters().keys()) engine.get_parameter(name);
      return false;
    }
    engine.copy_to(*next.model);
    const std::scoped_lock lock(mutex_);
    std::swap(latest_, next);
    return true;
  }

  /// Any thread may call it, once publish() has returned.
  Copy latest() const {
    const std::scoped_lock lock(mutex_);
    if (!latest_.model) throw UsageError("nothing is published yet: call Published::publish first");
    return latest_;
  }

 private:
  // Readers keep it alive, so a Copy may outlive this object.
  struct Pool {
    std::mutex mutex;
    std::vector<std::shared_ptr<Model>> spare;
  };

  /// A spare copy, which becomes spare again when its last holder lets go.
  std::shared_ptr<Model> borrow() {
    std::unique_lock lock(pool_->mutex);
    if (pool_->spare.empty()) return nullptr;
    const std::shared_ptr<Model> model = std::move(pool_->spare.back());
    pool_->spare.pop_back();
    lock.unlock();
    return {model.get(), [pool = pool_, model](Model* /*same*/) {
              const std::scoped_lock returning(pool->mutex);
              pool->spare.push_back(model);
            }};
  }

  const std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
  mutable std::mutex mutex_;
  Copy latest_;
};

}  // namespace stretto
