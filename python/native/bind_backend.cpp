// The torch.distributed back end, and the ending of its jobs as the process exits.
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "python/native/interpreter.hpp"
#include "stretto/tensors/backend/torch_backend.hpp"

namespace stretto::python {
namespace {

using detail::BackendJob;
using detail::TorchBackend;

/// The jobs that this process may still have to leave. The GIL guards them. They are never
/// destroyed, since they are needed after the interpreter has ended.
struct OpenJobs {
  void leave() const {
    for (const auto& job : jobs) job->leave(failure);
  }

  std::vector<std::shared_ptr<BackendJob>> jobs;
  std::optional<std::string> failure;
};

OpenJobs& open_jobs() {
  static auto* const instance = new OpenJobs;
  return *instance;
}

c10::intrusive_ptr<TorchBackend> join_process_group(const c10::intrusive_ptr<c10d::Store>& store,
                                                    Rank rank, int size,
                                                    std::chrono::milliseconds timeout) {
  std::shared_ptr<BackendJob> job;
  {
    const py::gil_scoped_release released;
    job = std::make_shared<BackendJob>(*store, rank, size, detail::duration_of(timeout));
  }
  std::erase_if(open_jobs().jobs, [](const auto& old) { return !old->rank_context(); });
  open_jobs().jobs.push_back(job);
  return c10::make_intrusive<TorchBackend>(std::move(job), size, timeout);
}

class NamedGroup final : public c10d::ProcessGroup {
 public:
  using c10d::ProcessGroup::ProcessGroup;

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override {
    return getDefaultBackend()->getBackendName();
  }
};

c10::intrusive_ptr<c10d::ProcessGroup> named_group(const c10::intrusive_ptr<TorchBackend>& backend,
                                                   const c10d::ProcessGroup& like) {
  auto group =
      c10::make_intrusive<NamedGroup>(like.getStore(), backend->getRank(), backend->getSize());
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  group->setBoundDeviceId(like.getBoundDeviceId());
  for (const at::DeviceType device : {at::kCPU, at::kCUDA}) {
    group->setBackend(device, c10d::ProcessGroup::CUSTOM, backend);
  }
  return group;
}

void leave_process_groups(std::optional<std::string> failure, bool at_once) {
  open_jobs().failure = std::move(failure);
  if (!at_once && Py_AtExit([] { open_jobs().leave(); }) == 0) return;
  const OpenJobs all = open_jobs();
  const py::gil_scoped_release released;
  all.leave();
}

void stop_callbacks() {
  const OpenJobs all = open_jobs();
  const py::gil_scoped_release released;
  for (const auto& job : all.jobs) {
    if (job->rank_context()) job->callback_threads().stop();
  }
}

}  // namespace

void bind_backend(py::module_& module) {
  py::module_::import("torch.distributed");
  py::class_<TorchBackend, c10d::Backend, c10::intrusive_ptr<TorchBackend>>(module, "Backend")
      .def_static("join", &join_process_group)
      .def("subgroup", &TorchBackend::subgroup)
      .def("clear_on_leaving",
           [](const TorchBackend& self, c10::intrusive_ptr<c10d::Store> store, std::string prefix) {
             self.job()->clear_on_leaving(std::move(store), std::move(prefix));
           })
      .def("is_live",
           [](const TorchBackend& self) { return self.job()->rank_context() != nullptr; })
      // new_group calls this on the ranks that it leaves out, which have nothing to do here.
      .def("perform_nocolor_split", [](const TorchBackend& /*self*/, const py::object& /*gpu*/) {});
  module.def("named_group", &named_group);
  module.def("leave_process_groups", &leave_process_groups);
  module.def("stop_callbacks", &stop_callbacks);
}

}  // namespace stretto::python
