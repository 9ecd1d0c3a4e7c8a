// What the architectures have in common. Each part works on whatever share of the heads, the
// vocabulary or the sequence its rank has, so none needs to know the layout.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "apps/models/config_keys.hpp"
#include "stretto/strategies/blueprint.hpp"
#include "stretto/strategies/layers.hpp"

namespace stretto::detail::inline apps {

template <class Child, class... Arguments>
std::shared_ptr<Child> add_child(torch::nn::Module& parent, const std::string& name,
                                 const Arguments&... arguments) {
  return parent.register_module(name, std::make_shared<Child>(arguments...));
}

// These draw no random numbers. The blueprint's `initialise` fills their parameters.
Linear blank_linear(std::int64_t inputs, std::int64_t outputs, LinearOptions options);
Embedding blank_embedding(std::int64_t rows, std::int64_t width,
                          std::optional<std::int64_t> padding = {});

at::Tensor activate(Activation activation, const at::Tensor& x);
/// The activation of `gate`, times `up`.
at::Tensor gated(Activation activation, const at::Tensor& gate, const at::Tensor& up);

struct NormOptions {
  enum class Kind { layer, root_mean_square };
  Kind kind = Kind::layer;
  std::int64_t width = 0;
  double epsilon = 0;
};

class Norm : public torch::nn::Module {
 public:
  explicit Norm(const NormOptions& options);

  at::Tensor forward(const at::Tensor& x) const { return normalise(x, weight_); }
  /// For a share of the outputs of `source`.
  at::Tensor forward(const at::Tensor& x, const LinearImpl& source) const {
    return normalise(x, source.shared(weight_));
  }

 private:
  at::Tensor normalise(const at::Tensor& x, const at::Tensor& gain) const;

  NormOptions options_;
  at::Tensor weight_;
  at::Tensor bias_;
};

/// Each is [samples, tokens, heads, head width]. Groups of queries may share a key and a value.
struct Heads {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
};

/// Causal attention, as [samples, tokens, features]. `source` is the layer that made the queries.
/// With a `window`, a token sees only so many, its own included.
at::Tensor attend(const Heads& heads, double scale, double dropout, const LinearImpl& source,
                  std::int64_t window = 0);

/// The last block: a norm, named `body`.`norm`, and this rank's share of the logits. Given targets,
/// it gives their summed cross-entropy instead.
class Head : public Block {
 public:
  Head(const std::string& body, const std::string& norm, const NormOptions& options,
       std::int64_t vocabulary);

  Tensors forward(const Tensors& inputs) override;
  Tensors forward_with_targets(const Tensors& inputs, const Tensors& targets) override;

 private:
  std::shared_ptr<Norm> norm_;
  Linear logits_;
};

/// Biases start at 0, the gains of norms at 1, and matrices as normal noise.
void initialise(const std::string& name, const at::Tensor& value, double deviation);

}  // namespace stretto::detail::inline apps
