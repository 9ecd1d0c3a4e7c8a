// The pieces of an engine's weights and gradients, and the stages of a step. From these,
// stretto/_shards.py makes whole tensors.
#include <pybind11/native_enum.h>

#include "python/native/interpreter.hpp"
#include "python/native/python_updater.hpp"
#include "stretto/strategies/engine/engine_access.hpp"
#include "stretto/strategies/optim/owners.hpp"

namespace stretto::python {
namespace {

using detail::EngineAccess;
using detail::Index;
using detail::ShardedModel;
using detail::Urgency;
using Calls = PythonUpdater::Calls;
using Key = detail::ShardServer::Key;

class PythonFace final : public detail::Face {
 public:
  explicit PythonFace(std::function<void(const std::string&)> run_script)
      : run_script_(std::move(run_script)) {}

  void follow(const std::string& payload) override { run_script_(payload); }
  bool has_pytorchs_rules() const override { return true; }

 private:
  std::function<void(const std::string&)> run_script_;
};

/// Parameters are numbered as in layout(). Python keeps the engine alive.
class Shards {
 public:
  using Cut = std::array<std::int64_t, 5>;
  /// A parameter's name, this rank's piece of its master, that piece's Slice, the size of each
  /// shard's piece, whether it can train, whether it is whole at all times, and whether this rank
  /// is in the first of its replicas.
  using Entry =
      std::tuple<std::string, at::Tensor, Cut, std::vector<std::int64_t>, bool, bool, bool>;

  Shards(Engine& engine, std::function<void(const std::string&)> run_script, Calls calls)
      : engine_(engine), model_(EngineAccess::model(engine)) {
    model_.set_face(std::make_unique<PythonFace>(std::move(run_script)));
    weights().stop_absorbing();
    model_.optimizer_step().replace_updater(
        std::make_unique<PythonUpdater>(model_.table(), std::move(calls)));
  }

  std::uint64_t number() const { return model_.number(); }
  std::vector<Entry> layout() const {
    const detail::ParameterTable& table = model_.table();
    std::vector<Entry> entries;
    for (const detail::Parameter& parameter : table.parameters) {
      const detail::Piece own = table.piece(parameter);
      const auto [offset, run, stride, first, count] = table.slice(parameter);
      entries.emplace_back(
          parameter.info.name, own.in_shard.of(weights().master(parameter.flat)).variable_data(),
          Cut{offset, run, stride, first, count}, table.piece_counts(parameter),
          table.flats[parameter.flat].trainable, !weights().is_sharded(parameter.unit),
          table.groups_of(parameter).is_first_replica);
    }
    return entries;
  }
  std::vector<Rank> shard_group() const { return model_.context().data_groups.shard_group; }

  std::tuple<int, bool, bool> join(const std::string& what, Urgency urgency,
                                   std::uint64_t fingerprint) const {
    EngineAccess::hooks(engine_).expect_idle(what.c_str());
    const detail::Turn turn = model_.uneven_join().join(what, urgency, fingerprint);
    return {turn.leader, turn.is_unanimous, turn.has_unsettled};
  }
  void log(std::string payload, std::string description) const {
    model_.log_scripted(std::move(payload), std::move(description));
  }

  at::Tensor fetch(const std::vector<std::tuple<Rank, Key, std::int64_t>>& pieces,
                   const at::Tensor& own) const {
    std::vector<detail::ShardServer::Holding> holdings;
    holdings.reserve(pieces.size());
    for (const auto& [rank, key, count] : pieces) holdings.push_back({rank, key, count});
    model_.context().wait_for_last_stream();
    return weights().server().fetch(holdings, own);
  }
  at::Tensor gather(Index index, const at::Tensor& own) const {
    return weights().gather(index, own);
  }
  void publish(Key key, const at::Tensor& own) const { weights().server().publish(key, own); }
  void retire(Key key) const { weights().server().retire(key); }
  void keep_fetched(bool keeps) const { EngineAccess::hooks(engine_).keep_fetched(keeps); }

  std::vector<at::Tensor> on_owners(const std::vector<Index>& parameters,
                                    const std::vector<at::Tensor>& pieces,
                                    const detail::Owners::Compute& compute) {
    if (!owners_) owners_.emplace(model_.context());
    return owners_->map(parameters, pieces, compute);
  }

  void begin_change() const { weights().begin_change(); }
  void end_change(const std::vector<Index>& written, bool is_within_stage) const {
    for (const Index flat : flats_of(model_.table(), written)) weights().all_gather(flat);
    weights().end_change(is_within_stage ? detail::Reach::stage : detail::Reach::job);
  }

  bool has_unsettled() const { return model_.optimizer_step().has_worked(); }
  bool settle() const { return model_.optimizer_step().hand_out_gradients(); }
  bool has_gradient(Index index) const { return settled().undivided().at(index).defined(); }
  at::Tensor gradient(Index index) const { return settled().pieces().at(index); }
  bool is_spent(Index index) const { return settled().is_spent(index); }
  void set_gradient(Index index, const at::Tensor& piece) const {
    model_.optimizer_step().set_gradient(index, piece.variable_data());
  }
  void reset_gradient(Index index, bool keeps_zeros) const {
    model_.optimizer_step().reset_gradient(index, keeps_zeros);
  }
  void discard_gradients() const { model_.optimizer_step().discard(); }

 private:
  detail::Weights& weights() const { return model_.weights(); }
  detail::SettledGradients& settled() const { return model_.gradients().settled(); }

  Engine& engine_;
  ShardedModel& model_;
  std::optional<detail::Owners> owners_;
};

}  // namespace

void bind_shards(py::module_& module) {
  py::native_enum<Urgency>(module, "Urgency", "enum.Enum")
      .value("write", Urgency::write)
      .value("read", Urgency::read)
      .finalize();
  py::class_<Shards>(module, "Shards")
      .def(py::init([](Engine& engine, std::function<void(const std::string&)> run_script,
                       decltype(Calls::step) step, decltype(Calls::left_to_others) left_to_others,
                       decltype(Calls::expect_state) expect_state,
                       decltype(Calls::state_of) state_of, decltype(Calls::steps_of) steps_of,
                       decltype(Calls::set_steps) set_steps) {
        return Shards(engine, std::move(run_script),
                      {std::move(step), std::move(left_to_others), std::move(expect_state),
                       std::move(state_of), std::move(steps_of), std::move(set_steps)});
      }))
      .def("number", &Shards::number)
      .def("layout", &Shards::layout)
      .def("shard_group", &Shards::shard_group)
      .def("join", &Shards::join, Released())
      .def("log", &Shards::log, Released())
      .def("fetch", &Shards::fetch, Released())
      .def("gather", &Shards::gather, Released())
      .def("publish", &Shards::publish, Released())
      .def("retire", &Shards::retire, Released())
      .def("keep_fetched", &Shards::keep_fetched, Released())
      .def("on_owners", &Shards::on_owners, Released())
      .def("begin_change", &Shards::begin_change, Released())
      .def("end_change", &Shards::end_change, Released())
      .def("has_unsettled", &Shards::has_unsettled)
      .def("settle", &Shards::settle, Released())
      .def("has_gradient", &Shards::has_gradient)
      .def("gradient", &Shards::gradient)
      .def("set_gradient", &Shards::set_gradient)
      .def("is_spent", &Shards::is_spent)
      .def("reset_gradient", &Shards::reset_gradient)
      .def("discard_gradients", &Shards::discard_gradients, Released());
}

}  // namespace stretto::python
