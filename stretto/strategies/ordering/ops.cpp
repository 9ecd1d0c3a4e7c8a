#include "stretto/strategies/ordering/ops.hpp"

#include <array>
#include <tuple>

#include <fmt/ranges.h>

#include "stretto/runtime/wire.hpp"

namespace stretto::detail::inline strategies {
namespace {

struct OpInWords {
  std::string operator()(const ops::Unshard& op) const {
    if (op.phase == Phase::backward) {
      return fmt::format("went back through a call of unit {:?}", subject);
    }
    return fmt::format("called unit {:?}{}", subject,
                       op.phase == Phase::inference ? " without gradients" : "");
  }
  std::string operator()(const ops::Reshard& /*op*/) const {
    return fmt::format("came to the end of unit {:?}", subject);
  }
  std::string operator()(const ops::ReduceGrad& /*op*/) const {
    return fmt::format("had the whole gradient of {:?}", subject);
  }
  std::string operator()(const ops::ReduceHeld& op) const {
    return fmt::format("summed the gradients that data ranks {} hold", op.holders);
  }
  std::string operator()(const ops::AllReduce& op) const {
    if (!op.stats_module) return fmt::format("summed {} numbers", op.count);
    return fmt::format("{} {:?}", op.phase == Phase::forward ? "called" : "went back through",
                       subject);
  }
  std::string operator()(const ops::ReadParameter& /*op*/) const {
    return fmt::format("read parameter {:?}", subject);
  }
  std::string operator()(const ops::ZeroGrad& /*op*/) const { return "called Engine::zero_grad"; }
  std::string operator()(const ops::Step& op) const {
    return fmt::format("called Engine::step with lr {}{}", op.lr,
                       op.optimizer == 0 ? "" : fmt::format(" of optimizer {}", op.optimizer + 1));
  }
  std::string operator()(const ops::Scripted& /*op*/) const { return subject; }

  const std::string& subject;
};

std::string in_words(const LoggedOp& logged) {
  std::string words = std::visit(OpInWords{logged.subject}, logged.op);
  if (logged.engine != 0) words += fmt::format(" in engine {}", logged.engine + 1);
  return words;
}

std::string in_words(const checks::EngineSettings& settings) {
  constexpr std::array optimizers{"AdamW", "Adam", "Sgd", "TorchOptimizer", "Muon"};
  constexpr std::array modes{"ddp", "zero1", "zero2", "fsdp", "auto"};
  constexpr std::array wires{"fp32", "bf16", "int8"};
  std::vector<std::string> fields;
  fields.reserve(settings.optimizer_fields.size());
  for (const auto& field : settings.optimizer_fields) {
    fields.push_back(std::visit([](auto value) { return fmt::format("{}", value); }, field));
  }
  const auto& [stages, schedule, chunks, blocks_per_stage] = settings.pipeline;
  return fmt::format(
      "made an engine with {}({}), groups {}, {}, shard_group {}, pipeline {}, tensor {}, {}, clip "
      "{}, seed {}, overlap {}, offload {}, memory {} and wire {}{}",
      optimizers.at(settings.optimizer), fmt::join(fields, ", "), settings.groups,
      modes.at(static_cast<std::size_t>(settings.sharding)), settings.shard_group,
      std::tuple(stages, static_cast<int>(schedule), chunks, blocks_per_stage),
      boost::pfr::structure_to_tuple(settings.tensor), c10::toString(settings.dtype), settings.clip,
      settings.seed ? std::to_string(*settings.seed) : "unset", settings.overlap, settings.offload,
      settings.memory_bytes, wires.at(static_cast<std::size_t>(settings.wire)),
      settings.reproducible_threads
          ? fmt::format(", reproducible with --threads {} and repeat_every {}",
                        *settings.reproducible_threads, settings.repeat_every)
          : "");
}

std::string in_words(const checks::HasParameter& parameter) {
  return fmt::format("built a model with {} parameter {:?}, {}{}, in {}",
                     parameter.is_trainable ? "the" : "the frozen", parameter.name,
                     c10::toString(parameter.dtype), parameter.shape,
                     parameter.unit ? fmt::format("unit {:?}", *parameter.unit) : "no unit");
}

std::string in_words(const checks::EndOfParameters& /*check*/) {
  return "built a model with no further parameter there";
}

std::string in_words(const checks::HasBuffer& buffer) {
  return fmt::format("built a model with the buffer {:?}, {}{}", buffer.name,
                     c10::toString(buffer.dtype), buffer.shape);
}

std::string in_words(const checks::EndOfBuffers& /*check*/) {
  return "built a model with no further buffer";
}

std::string in_words(const checks::SetParameter& set) { return fmt::format("set {:?}", set.name); }

std::string in_words(const checks::RunMicrobatches& run) {
  return fmt::format("gave {} {} microbatches", run.method, run.count);
}

std::string in_words(const checks::PipelineForward& /*check*/) { return "called Engine::forward"; }

std::string in_words(const checks::Joined& /*check*/) { return "went on after all ranks had met"; }

std::string in_words(const checks::CannotFollow& wait) {
  return fmt::format("was out of work and waiting in {}", wait.method);
}

}  // namespace

std::string encode_logged(const LoggedValue& value) { return wire::encode(value).bytes; }

LoggedValue decode_logged(const std::string& encoded) {
  return wire::decode<LoggedValue>({.bytes = encoded});
}

std::string describe_logged(const std::string& encoded) {
  return std::visit([](const auto& value) { return in_words(value); }, decode_logged(encoded));
}

}  // namespace stretto::detail::inline strategies
