#include "apps/train/evaluator.hpp"

#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "apps/models/language_model.hpp"
#include "apps/settings/inputs.hpp"
#include "apps/train/engine_setup.hpp"
#include "stretto/runtime/support/json_text.hpp"
#include "stretto/tensors/rank_context.hpp"

namespace stretto::detail::inline apps {

void evaluate_model(const World& world, TrainSettings settings, bool prints_json) {
  const RunInputs inputs = agree_on_inputs(world, settings, std::nullopt);
  const std::int64_t samples = std::min(settings.global_batch, inputs.training.count());
  settings.global_batch = samples;
  choose_defaults(settings, inputs.model.outline, world.size(), gather_gpu_facts(world));
  // SGD without momentum keeps no state.
  Engine engine(world, blueprint_of(inputs.model, settings.seq_len), Sgd{},
                options_for(settings, layout_of(settings, world.size())));
  const double loss = mean_loss(world, engine, inputs.training, samples, *settings.micro_batch);
  engine.finish();
  if (!std::isfinite(loss)) {
    return WorldAccess::rank_context(world)->runtime().stopped(
        1, fmt::format("the loss of {} is {}: its weights have diverged, or overflow in {}",
                       shown(settings.model), loss, word_for(settings.precision.value())));
  }
  if (world.rank() != 0) return;

  const std::int64_t tokens = samples * settings.seq_len;
  if (prints_json) {
    fmt::print("{}\n", json_line({{"loss", loss},
                                  {"perplexity", std::exp(loss)},
                                  {"tokens", tokens},
                                  {"samples", samples},
                                  {"seq_len", settings.seq_len}}));
  } else {
    fmt::print("loss {:.6f}  perplexity {:.4f}  on {} tokens, in samples of {}\n", loss,
               std::exp(loss), fmt::group_digits(tokens), settings.seq_len);
  }
}

}  // namespace stretto::detail::inline apps
