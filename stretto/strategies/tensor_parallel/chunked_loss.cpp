#include "stretto/strategies/tensor_parallel/chunked_loss.hpp"

#include <cmath>

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stretto/strategies/activation_checkpointing/recompute.hpp"
#include "stretto/strategies/tensor_parallel/loss_chunks.hpp"
#include "stretto/strategies/tensor_parallel/transfers.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct LossSetting : torch::CustomClassHolder {
  std::weak_ptr<EngineInterface> engine;
  Factor head;
  std::int64_t classes = 0;
  bool is_split = false;
  bool trains_input = false;
  bool trains_weight = false;
  bool trains_bias = false;
  /// The gradients are made for a loss that is multiplied by this, or fp16 would lose the small
  /// ones.
  double scale = 1;
  /// False if the gradients would be dropped and computed again. They are then left unfilled.
  bool fills_gradients = true;
};

/// One forward over all tokens.
class ChunkedLoss {
 public:
  ChunkedLoss(const LossSetting& setting, const at::Tensor& rows, const at::Tensor& ids)
      : setting_(setting),
        weight_(setting.head.outputs_by_inputs()),
        wide_type_(at::promote_types(rows.scalar_type(), at::kFloat)),
        keeps_factors_(keeps_logit_gradient(rows.size(0), rows.size(1), rows.element_size())) {
    if (setting.is_split) ranks_ = expect_alive(setting.engine)->tensor_ranks();
    const TensorPlace place = ranks_ ? TensorPlace{ranks_->rank(), ranks_->size()} : TensorPlace{};
    const Range own = place.share_of(setting.classes);
    assert_on_device((((ids >= 0) & (ids < setting.classes)) | (ids == ignored_target)).all(),
                     "a target is outside the vocabulary");
    is_here_ = ((ids >= own.begin) & (ids < own.end())).unsqueeze(1);
    columns_ = (ids.unsqueeze(1) - own.begin) * is_here_;
    counts_ = (ids != ignored_target).unsqueeze(1);

    const at::Tensor picked = at::empty({rows.size(0), 1}, rows.options().dtype(wide_type_));
    if (setting.trains_input) input_gradient = at::empty_like(rows);
    if (setting.trains_bias) bias_gradient = at::zeros({own.count}, picked.options());
    // By the largest share, so that all tensor ranks cut alike.
    const std::int64_t length = tokens_per_chunk(
        TensorPlace{0, place.size}.share_of(setting.classes).count, !rows.is_cpu());
    for (std::int64_t first = 0; first < rows.size(0); first += length) {
      const Range chunk{first, std::min(length, rows.size(0) - first)};
      chunk.of(picked).copy_(take(chunk, chunk.of(rows)));
    }
    loss = -at::where(is_here_, picked, 0).sum();
    if (ranks_) ranks_->all_reduce(loss);
    if (setting.trains_input) input_gradient.mul_(counts_);
  }

  at::Tensor loss;
  at::Tensor input_gradient;
  at::Tensor bias_gradient;
  /// The weight's gradient, or else pairs of matrices whose products add up to it.
  variable_list weight_terms;

 private:
  /// Returns the log-probability of each target that is among this rank's classes.
  at::Tensor take(Range chunk, const at::Tensor& rows) {
    at::Tensor logits = product_of(rows, weight_.t(), setting_.head.bias);
    const at::Tensor logs = logits.log_softmax(1, wide_type_);
    if (ranks_) {
      const at::Tensor own_mass = logits.narrow(1, 0, 1) - logs.narrow(1, 0, 1);
      logs.add_(own_mass - ranks_->all_gather(own_mass).logsumexp(0));
    }
    const at::Tensor picked = logs.gather(1, chunk.of(columns_));
    if (!setting_.trains_input && !setting_.trains_weight && !setting_.trains_bias) return picked;

    if (setting_.fills_gradients) to_gradient(chunk, logits, logs, picked);
    pass_back(chunk, rows, logits);
    return picked;
  }

  void to_gradient(Range chunk, at::Tensor& logits, const at::Tensor& logs,
                   const at::Tensor& picked) const {
    // The logits make way for their gradient: the softmax, less 1 at the target.
    if (setting_.scale != 1) logs.add_(std::log(setting_.scale));
    at::exp_out(logits, logs);
    const at::Tensor at_target =
        (picked.exp() - chunk.of(is_here_).to(wide_type_)) * setting_.scale;
    logits.scatter_(1, chunk.of(columns_), at_target.to(logits.scalar_type()));
  }

  // Ignored tokens are masked in the narrow matrices, which spares a pass over the wide one.
  void pass_back(Range chunk, const at::Tensor& rows, const at::Tensor& gradient) {
    const bool fills = setting_.fills_gradients;
    if (fills && setting_.trains_input)
      chunk.of(input_gradient).copy_(product_of(gradient, weight_));
    const at::Tensor counts = chunk.of(counts_);
    if (fills && setting_.trains_bias)
      bias_gradient += (gradient * counts).sum(0, false, wide_type_);
    if (!setting_.trains_weight) return;
    const at::Tensor counted = (rows * counts).to(gradient.scalar_type());
    const at::Tensor left = (setting_.head.is_transposed ? counted : gradient).t();
    const at::Tensor& right = setting_.head.is_transposed ? gradient : counted;
    if (keeps_factors_) {
      weight_terms.insert(weight_terms.end(), {left, right});
      return;
    }
    const bool is_first = weight_terms.empty();
    if (is_first) {
      weight_terms = {at::empty(setting_.head.weight.sizes(), rows.options().dtype(wide_type_))};
    }
    if (fills) add_product(weight_terms.front(), left, right, is_first);
  }

  const LossSetting& setting_;
  const at::Tensor weight_;
  const at::ScalarType wide_type_;
  const bool keeps_factors_;
  std::optional<World> ranks_;
  // Each is a column, with a row for each token.
  at::Tensor counts_;
  at::Tensor is_here_;
  at::Tensor columns_;
};

GradientWriter writer_of(variable_list terms, const at::Tensor& factor, bool is_transposed) {
  return [terms = std::move(terms), factor, is_transposed](at::Tensor sum, bool overwrites) {
    if (terms.size() == 1) {
      overwrites ? at::mul_out(sum, terms[0], factor) : sum.addcmul_(terms[0], factor);
    } else if (terms.empty() && overwrites) {
      sum.zero_();
    }
    for (std::size_t next = 0; next + 1 < terms.size(); next += 2) {
      // The narrow one takes the factor.
      const at::Tensor left = is_transposed ? terms[next] * factor : terms[next];
      const at::Tensor right = is_transposed ? terms[next + 1] : terms[next + 1] * factor;
      add_product(sum, left, right, overwrites && next == 0);
    }
  };
}

// Its operands are the input, the weight and, if there is one, the bias.
struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static at::Tensor forward(AutogradContext* context, at::TensorList operands,
                            const at::Tensor& targets,
                            const c10::intrusive_ptr<LossSetting>& setting) {
    at::Tensor input = operands.front();
    if (setting->is_split) input = start_all_gather(*expect_alive(setting->engine), input).wait();
    if (input.dim() == 0 || targets.scalar_type() != at::kLong ||
        input.sizes().slice(0, input.dim() - 1) != targets.sizes()) {
      throw UsageError(fmt::format(
          "cross_entropy takes a target for each row of its input of shape {}, in int64, not {}{}",
          input.sizes().vec(), c10::toString(targets.scalar_type()), targets.sizes().vec()));
    }
    ChunkedLoss all(*setting, as_rows(input), targets.flatten());
    if (setting->trains_input) all.input_gradient = all.input_gradient.reshape(input.sizes());
    all.weight_terms.insert(all.weight_terms.begin(), {all.input_gradient, all.bias_gradient});
    context->save_for_backward(all.weight_terms);
    context->saved_data["setting"] = c10::IValue::make_capsule(setting);
    return all.loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (at::GradMode::is_enabled()) {
      throw UsageError("Linear::cross_entropy has no second derivative: use split_cross_entropy");
    }
    const auto setting =
        c10::static_intrusive_pointer_cast<LossSetting>(context->saved_data["setting"].toCapsule());
    const auto engine = setting->is_split ? expect_alive(setting->engine) : setting->engine.lock();
    const Factor& head = setting->head;
    const variable_list saved = context->get_saved_variables();
    const at::Tensor factor = gradients.front() / setting->scale;

    at::Tensor terms = setting->trains_input ? saved[0] * factor : at::Tensor();
    Pending sum = setting->is_split && terms.defined() ? start_sum(*engine, terms)
                                                       : Pending([=] { return terms; });
    variable_list results(2);
    if (setting->trains_weight) {
      const GradientWriter write =
          writer_of({saved.begin() + 2, saved.end()}, factor, head.is_transposed);
      if (!engine || !engine->take_gradient(head.weight, write)) {
        results[1] = at::empty(head.weight.sizes(), factor.options());
        write(results[1], /*overwrites=*/true);
      }
    }
    if (head.bias.defined()) results.push_back(setting->trains_bias ? saved[1] * factor : saved[1]);
    results.front() = sum.wait();
    results.resize(results.size() + 2);
    return results;
  }
};

}  // namespace

at::Tensor chunked_cross_entropy(const std::shared_ptr<EngineInterface>& engine,
                                 const at::Tensor& input, const Factor& head,
                                 const at::Tensor& targets, std::int64_t classes, bool is_split) {
  const auto trains = [](const at::Tensor& operand) {
    return at::GradMode::is_enabled() && operand.defined() && operand.requires_grad();
  };
  const auto setting = c10::make_intrusive<LossSetting>();
  setting->engine = engine;
  setting->head = head;
  setting->classes = classes;
  setting->is_split = is_split;
  setting->trains_input = trains(input);
  setting->trains_weight = trains(head.weight);
  setting->trains_bias = trains(head.bias);
  setting->scale = engine ? engine->loss_scale() : 1;
  setting->fills_gradients = !are_saved_tensors_dropped();
  variable_list operands{input, head.weight};
  if (head.bias.defined()) operands.push_back(head.bias);
  return CrossEntropy::apply(at::TensorList(operands), targets, setting);
}

}  // namespace stretto::detail::inline strategies
