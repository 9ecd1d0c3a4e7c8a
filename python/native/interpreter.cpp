#include "python/native/interpreter.hpp"

#include <pthread.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/tensors/rank_context.hpp"

namespace stretto::python {
namespace {

const char* kind_of(const Error& error) {
  if (dynamic_cast<const UsageError*>(&error)) return "UsageError";
  if (dynamic_cast<const PeerError*>(&error)) return "PeerError";
  return dynamic_cast<const TimeoutError*>(&error) ? "TimeoutError" : "Error";
}

void set_python_error(const Error& error) {
  const py::object translated = py::module_::import("stretto._errors")
                                    .attr("translate")(kind_of(error), py::bytes(error.what()));
  py::set_error(py::type::of(translated), translated);
}

/// The one kind of exception that autograd carries to Python unchanged, from any thread.
python_error take_python_error() {
  python_error error;
  error.persist();
  return error;
}

class Interpreter final : public detail::Embedder {
 public:
  bool is_forked() const { return process != 0 && process != getpid(); }

  void while_waiting() override {
    if (PyThread_get_thread_ident() != main_thread || !Py_IsInitialized()) return;
    std::optional<python_error> raised;
    {
      const py::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() == 0) return;
      raised.emplace(take_python_error());
    }
    if (const auto own = rank_context.lock()) {
      const detail::Uninterrupted uninterrupted;
      own->fail(std::make_exception_ptr(Error("it was interrupted")));
    }
    throw std::move(*raised);
  }

  // Freeing a storage that Python has seen, or that NumPy owns, takes the GIL.
  void release(std::shared_ptr<void> owner) override {
    const std::scoped_lock lock(released_->mutex);
    released_->owners.push_back(std::move(owner));
    if (released_->owners.size() > 1 || !Py_IsInitialized()) return;
    const auto free_later = [](void* self) {
      static_cast<Interpreter*>(self)->free_released();
      return 0;
    };
    Py_AddPendingCall(free_later, this);
  }

  [[noreturn]] void throw_through_autograd(const std::exception_ptr& error) override {
    try {
      std::rethrow_exception(error);
    } catch (const Error& own) {
      const py::gil_scoped_acquire gil;
      set_python_error(own);
      throw take_python_error();
    }
  }

  void free_released() override {
    if (is_forked()) return;
    std::vector<std::shared_ptr<void>> all;
    const std::scoped_lock lock(released_->mutex);
    all.swap(released_->owners);
  }

  /// For a forked child. The parent's list may be locked, and may hold memory on a GPU.
  void abandon_released() { released_ = new Released; }

  unsigned long main_thread = 0;
  /// The one that joined the job.
  pid_t process = 0;
  std::weak_ptr<detail::RankContext> rank_context;

 private:
  struct Released {
    std::mutex mutex;
    std::vector<std::shared_ptr<void>> owners;
  };

  Released* released_ = new Released;
};

Interpreter& interpreter() {
  static auto* const instance = new Interpreter;
  return *instance;
}

}  // namespace

void embed() {
  const py::object main = py::module_::import("threading").attr("main_thread")();
  interpreter().main_thread = main.attr("ident").cast<unsigned long>();
  detail::embed_in(interpreter());
  pthread_atfork(nullptr, nullptr, [] { interpreter().abandon_released(); });
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets the signature.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const Error& own) {
      set_python_error(own);
    } catch (const python_error&) {
      torch::translate_exception_to_python(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    }
  });
}

void fail_on_interrupt(const World& world) {
  interpreter().process = getpid();
  interpreter().rank_context = detail::WorldAccess::rank_context(world);
}

Call::Call() {
  if (interpreter().is_forked()) {
    throw UsageError(
        "a forked process, such as a DataLoader's worker, is no rank of the job: make this call in "
        "the process that forked it");
  }
  // Only the main thread gets pending calls, and it may be asleep.
  interpreter().free_released();
  released_.emplace();
}

void run_without_gil(const std::function<void()>& work) {
  if (interpreter().is_forked()) return;
  const py::gil_scoped_release released;
  const detail::Uninterrupted uninterrupted;
  work();
}

}  // namespace stretto::python
