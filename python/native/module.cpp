// _stretto._native, which only the packages themselves use. _native.pyi gives its signatures.
#include <pybind11/chrono.h>
#include <pybind11/native_enum.h>

#include "python/native/interpreter.hpp"
#include "stretto/launch/rendezvous/external_rank.hpp"
#include "stretto/strategies/ordering/uneven_join.hpp"
#include "stretto/stretto.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/training/checkpoints/stores/saved_state.hpp"
#include "stretto/transports/cuda/settings.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::python {
namespace {

detail::RankContext& rank_context_of(const World& world) {
  return *detail::WorldAccess::rank_context(world);
}

void bind_world(py::module_& module) {
  py::native_enum<DeviceChoice>(module, "Device", "enum.Enum")
      .value("auto", DeviceChoice::automatic)
      .value("cpu", DeviceChoice::cpu)
      .value("cuda", DeviceChoice::cuda)
      .finalize();
  py::native_enum<Reduction>(module, "Reduction", "enum.Enum")
      .value("sum", Reduction::sum)
      .value("product", Reduction::product)
      .value("min", Reduction::min)
      .value("max", Reduction::max)
      .value("average", Reduction::average)
      .value("bit_and", Reduction::bit_and)
      .value("bit_or", Reduction::bit_or)
      .value("bit_xor", Reduction::bit_xor)
      .finalize();
  py::class_<Pending, Held<Pending>>(module, "Pending")
      .def("is_ready", &Pending::is_ready)
      .def("wait", &Pending::wait, Released());
  py::class_<World, Held<World>>(module, "World")
      .def_static(
          "join",
          [](DeviceChoice device) {
            World world = World::join({device});
            fail_on_interrupt(world);
            return world;
          },
          Released())
      .def(
          "leave", [](const World& world) { rank_context_of(world).leave(); }, Released())
      .def_static(
          "join_to_leave",
          [](const std::vector<World>& worlds, bool follows) {
            std::vector<detail::UnevenJoin*> joins;
            joins.reserve(worlds.size());
            for (const World& world : worlds) joins.push_back(&detail::UnevenJoin::of(world));
            detail::UnevenJoin::join_to_leave(joins, follows);
          },
          Released())
      .def("may_restart",
           [](const World& world) { return rank_context_of(world).runtime().may_restart(); })
      .def("members", &detail::WorldAccess::members)
      .def("fail",
           [](const World& world, const std::string& cause, bool is_misuse) {
             run_without_gil([&] {
               rank_context_of(world).fail(is_misuse ? std::make_exception_ptr(UsageError(cause))
                                                     : std::make_exception_ptr(Error(cause)));
             });
           })
      .def("exit_status",
           [](const World& world) { return rank_context_of(world).runtime().exit_status(); })
      .def("rank", &World::rank)
      .def("size", &World::size)
      .def("local_rank", &World::local_rank)
      .def("device", &World::device)
      .def("restarts", &World::restarts)
      .def("independent", &World::independent)
      .def("mark_step", &World::mark_step, Released())
      .def("in_programs_order", &detail::WorldAccess::in_programs_order)
      .def("peak_buffer_bytes",
           [](const World& world) {
             const auto gpu = detail::gpu_facts(rank_context_of(world).runtime().device());
             return gpu ? gpu->peak_bytes : 0;
           })
      .def("subset", &World::subset)
      .def("all_reduce", &World::all_reduce, Released())
      .def("broadcast", &World::broadcast, Released())
      .def("all_gather", &World::all_gather, Released())
      .def("reduce_scatter", &World::reduce_scatter, Released())
      .def("barrier", &World::barrier, Released())
      .def("all_reduce_async", &World::all_reduce_async, Released())
      .def("broadcast_async", &World::broadcast_async, Released())
      .def("all_gather_async", &World::all_gather_async, Released())
      .def("reduce_scatter_async", &World::reduce_scatter_async, Released())
      .def("reduce", &World::reduce, Released())
      .def("reduce_async", &World::reduce_async, Released())
      .def("gather", &World::gather, Released())
      .def("gather_async", &World::gather_async, Released())
      .def("scatter", &World::scatter, Released())
      .def("scatter_async", &World::scatter_async, Released())
      .def("all_to_all", &World::all_to_all, Released())
      .def("all_to_all_async", &World::all_to_all_async, Released())
      .def("all_gather_into", &World::all_gather_into, Released())
      .def("all_gather_into_async", &World::all_gather_into_async, Released())
      .def("reduce_scatter_into", &World::reduce_scatter_into, Released())
      .def("reduce_scatter_into_async", &World::reduce_scatter_into_async, Released())
      .def("all_to_all_into", &World::all_to_all_into, Released())
      .def("all_to_all_into_async", &World::all_to_all_into_async, Released())
      .def("send", &World::send, Released())
      .def("send_async", &World::send_async, Released())
      .def("receive", &World::receive, Released())
      .def("receive_async", &World::receive_async, Released())
      .def("sum_metrics", &sum_metrics, Released());
}

void bind_checkpointer(py::module_& module) {
  using Value = detail::SavedState::Value;
  using Time = std::chrono::system_clock::time_point;
  py::class_<Checkpointer, Held<Checkpointer>>(module, "Checkpointer")
      .def_static(
          "open",
          [](Engine& engine, const std::optional<std::filesystem::path>& folder,
             std::int64_t every_steps, std::optional<std::chrono::duration<double>> every, int keep,
             std::optional<Time> deadline) {
            return Held<Checkpointer>(new Checkpointer(
                engine, {folder.value_or(""), every_steps, every, keep, deadline}));
          },
          Released())
      .def("add_engine", py::overload_cast<const std::string&, Engine&>(&Checkpointer::add),
           Released())
      .def("add_value",
           [](Checkpointer& checkpointer, const std::string& name, decltype(Value::get) get,
              decltype(Value::set) set, bool is_per_rank, Checkpointer::Regroup regroup) {
             detail::CheckpointerAccess::add(
                 checkpointer, name,
                 {std::move(get), std::move(set), is_per_rank, std::move(regroup)});
           })
      .def("restore", &Checkpointer::restore, Released())
      .def("restore_again", &detail::CheckpointerAccess::restore_again, Released())
      .def("step", &Checkpointer::step, Released())
      .def("save", &Checkpointer::save, Released());
}

void bind_data_and_watching(py::module_& module) {
  module.def(
      "batches", [](Rank rank, int ranks, std::int64_t count, std::int64_t global_batch,
                    bool shuffle, std::uint64_t seed, std::int64_t epoch, std::int64_t done) {
        return Sampler(rank, ranks, count, {global_batch, shuffle, seed}).batches({epoch, done});
      });
  py::class_<SummaryWriter, Held<SummaryWriter>>(module, "SummaryWriter")
      .def_static(
          "open",
          [](const World& world, const std::filesystem::path& folder, std::int64_t first_step) {
            return SummaryWriter(world, folder, first_step);
          },
          Released())
      .def("add_scalar", &SummaryWriter::add_scalar, Released())
      .def("add_scalars", &SummaryWriter::add_scalars, Released())
      .def("add_text", &SummaryWriter::add_text, Released())
      .def("add_histogram", &SummaryWriter::add_histogram, Released())
      .def("add_parameter_histograms", &SummaryWriter::add_parameter_histograms, Released())
      .def("export_scalars", &SummaryWriter::export_scalars, Released());
  py::class_<Trace, Held<Trace>>(module, "Trace")
      .def(py::init<const World&>())
      .def("save", &Trace::save, Released());
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  embed();
  bind_world(module);
  bind_backend(module);
  bind_engine(module);
  bind_actors(module);
  bind_checkpointer(module);
  bind_data_and_watching(module);
  module.def("pool_host_memory", &pool_host_memory);
  // An agent sets torchrun's variables too.
  module.def("launched_as", [] {
    const detail::ExternalRank external_rank =
        detail::find_external_rank().value_or(detail::ExternalRank{});
    return std::pair(external_rank.rank, external_rank.size);
  });
  module.def("stall_timeout", [] { return detail::stall_timeout_of_external_ranks(); });
  module.def("nccl_setting", &detail::nccl_setting);
}

}  // namespace stretto::python
