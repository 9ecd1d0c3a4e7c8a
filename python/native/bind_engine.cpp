#include <pybind11/native_enum.h>

#include "python/native/interpreter.hpp"
#include "python/native/module_proxy.hpp"
#include "stretto/strategies/engine/engine_access.hpp"
#include "stretto/strategies/mesh/partition.hpp"
#include "stretto/strategies/optim/exact_sum.hpp"
#include "stretto/strategies/tensor_parallel/product.hpp"

namespace stretto::python {
namespace {

using detail::EngineAccess;
using Factory = std::pair<std::string, std::function<std::shared_ptr<ModuleProxy>()>>;
using Load = std::function<std::pair<Tensors, Tensors>(std::int64_t)>;
using Score = std::function<std::pair<at::Tensor, std::int64_t>(const Tensors&, const Tensors&)>;

// A placeholder with no state, which a PythonUpdater replaces.
constexpr Sgd no_optimizer;

/// Python sees the uses of its parameters by itself, once bind_shards.cpp has given it the engine.
void stop_watching(Engine& engine) {
  EngineAccess::model(engine).set_face(std::make_unique<detail::Face>());
}

Held<Engine> pipeline_of(const World& world, const std::vector<Factory>& blocks,
                         const std::map<std::string, std::string>& ties,
                         const EngineOptions& options) {
  // Python converts the input by the same rule as without a pipeline.
  Blueprint model{.ties = ties, .converts_inputs = false};
  for (const auto& [name, make] : blocks) model.blocks.push_back({name, make});
  Held<Engine> engine(new Engine(world, model, no_optimizer, options));
  stop_watching(*engine);
  // The program keeps its modules, and may read their parameters at any time.
  EngineAccess::model(*engine).weights().gather_eagerly();
  return engine;
}

template <auto method>
auto over_microbatches(Engine& engine, std::int64_t count, const Load& load, const Score& score) {
  const auto microbatch = [&](std::int64_t index) {
    auto [inputs, targets] = load(index);
    return Microbatch{std::move(inputs), std::move(targets)};
  };
  return (engine.*method)({count, microbatch}, [&](const Tensors& outputs, const Tensors& targets) {
    return std::make_from_tuple<Loss>(score(outputs, targets));
  });
}

void bind_options(py::module_& module) {
  py::native_enum<Sharding>(module, "Sharding", "enum.Enum")
      .value("ddp", Sharding::ddp)
      .value("zero1", Sharding::zero1)
      .value("zero2", Sharding::zero2)
      .value("fsdp", Sharding::fsdp)
      .value("auto", Sharding::automatic)
      .finalize();
  py::native_enum<Wire>(module, "Wire", "enum.Enum")
      .value("fp32", Wire::fp32)
      .value("bf16", Wire::bf16)
      .value("int8", Wire::int8)
      .finalize();
  py::native_enum<Precision>(module, "Precision", "enum.Enum")
      .value("fp32", Precision::fp32)
      .value("bf16", Precision::bf16)
      .value("fp16", Precision::fp16)
      .finalize();
  py::native_enum<PipelineSchedule>(module, "Schedule", "enum.Enum")
      .value("gpipe", PipelineSchedule::gpipe)
      .value("1f1b", PipelineSchedule::one_f_one_b)
      .value("interleaved", PipelineSchedule::interleaved)
      .value("zero-bubble", PipelineSchedule::zero_bubble)
      .finalize();
  py::class_<EngineOptions>(module, "Options")
      .def(py::init([](Sharding sharding, int shard_group, Precision precision, double clip,
                       std::optional<std::uint64_t> seed, bool offload, int pipeline,
                       PipelineSchedule schedule, int chunks, std::vector<int> stages,
                       std::uint64_t memory_bytes, Wire wire, int tensor, int expert, int context,
                       bool reproducible, int repeat_every) {
        return EngineOptions{.sharding = sharding,
                             .shard_group = shard_group,
                             .pipeline = {pipeline, schedule, chunks, std::move(stages)},
                             .tensor = {.ranks = tensor},
                             .precision = precision,
                             .clip = clip,
                             .seed = seed,
                             .offload = offload,
                             .memory_bytes = memory_bytes,
                             .wire = wire,
                             .reproducible = reproducible,
                             .repeat_every = repeat_every,
                             .planned = detail::PlannedAxes{expert, context}};
      }))
      .def("use_strategy",
           [](EngineOptions& options, const World& world, const std::string& name) {
             System& system = detail::WorldAccess::rank_context(world)->runtime().system();
             options.strategy = system.find<StrategyMessages>(system.rank(), name);
           })
      .def("take_stages", [](EngineOptions& options, const std::vector<double>& costs) {
        std::vector<int> sizes = detail::split_into_stages(costs, options.pipeline);
        options.pipeline.blocks_per_stage.clear();
        return sizes;
      });
}

void bind_proxies(py::module_& module) {
  py::class_<ModuleProxy, std::shared_ptr<ModuleProxy>>(module, "ModuleProxy",
                                                        py::multiple_inheritance())
      .def(py::init())
      .def("add_parameter", &ModuleProxy::add_parameter)
      .def("add_buffer", &ModuleProxy::add_buffer)
      .def("add_child", &ModuleProxy::add_child)
      .def("split", &ModuleProxy::split)
      .def("hold_experts", &ModuleProxy::hold_experts)
      .def("set_forward", &ModuleProxy::set_forward);
  py::class_<UnitProxy, ModuleProxy, std::shared_ptr<UnitProxy>>(module, "UnitProxy",
                                                                 py::multiple_inheritance())
      .def(py::init())
      .def("call", &UnitProxy::call, Released())
      .def("run_again", &UnitProxy::run_again)
      .def("prepare_second_call", &UnitProxy::prepare_second_call, Released());
  py::class_<NormProxy, ModuleProxy, std::shared_ptr<NormProxy>>(module, "NormProxy")
      .def(py::init())
      .def("configure", &NormProxy::configure)
      .def("normalise", &NormProxy::normalise, Released());
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_options(module);
  bind_proxies(module);
  py::class_<Engine, Held<Engine>>(module, "Engine")
      .def_static(
          "of_module",
          [](const World& world, ModuleProxy& model, const EngineOptions& options) {
            Held<Engine> engine(new Engine(world, model, no_optimizer, options));
            stop_watching(*engine);
            return engine;
          },
          Released())
      .def_static("of_blocks", &pipeline_of, Released())
      .def(
          "lay_out_again",
          [](Engine& engine, ModuleProxy& model) {
            EngineAccess::lay_out_again(engine, model, no_optimizer);
            stop_watching(engine);
          },
          Released())
      .def("expect_more",
           [](Engine& engine, bool more) { return EngineAccess::hooks(engine).expect_more(more); })
      .def("mesh",
           [](const Engine& engine) {
             const auto& [data, pipeline, tensor] = engine.mesh();
             return std::tuple(data, pipeline, tensor);
           })
      .def("multiply",
           [](Engine& engine, const at::Tensor& input, const at::Tensor& weight,
              const std::optional<at::Tensor>& bias, bool is_transposed) {
             return detail::multiply(EngineAccess::hooks(engine).shared_from_this(), input,
                                     {{weight, bias.value_or(at::Tensor()), is_transposed}},
                                     /*gathers_input=*/false)
                 .front();
           })
      .def("backward", &Engine::backward, Released())
      .def(
          "step",
          [](Engine& engine, std::size_t optimizer) {
            const StepResult result = EngineAccess::step(engine, optimizer);
            return std::tuple(result.step, result.loss, result.count, result.grad_norm,
                              result.skipped, result.loss_scale, result.wait_seconds);
          },
          Released())
      .def("deal", &EngineAccess::deal, Released())
      .def("note_draws", &EngineAccess::note_draws)
      .def("is_repeating", &Engine::is_repeating)
      .def("draw_by_microbatch",
           [](Engine& engine, std::uint64_t seed, const std::function<void()>& forward) {
             EngineAccess::hooks(engine).draw_by_microbatch(seed, forward);
           })
      .def(
          "is_reproducible",
          [](Engine& engine) { return EngineAccess::model(engine).context().options.reproducible; })
      .def_static("binned_squares", &detail::binned_squares, Released())
      .def("finish", &Engine::finish, Released())
      .def("run", &over_microbatches<&Engine::run>, Released())
      .def("evaluate", &over_microbatches<&Engine::evaluate>, Released())
      .def("forward", &Engine::forward, Released())
      .def("get_parameter", &Engine::get_parameter, Released())
      .def("set_parameter", &Engine::set_parameter, Released());
  bind_shards(module);
}

}  // namespace stretto::python
