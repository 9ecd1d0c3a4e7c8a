#include "tests/gpu/double/communicators.hpp"

#include <cstdlib>
#include <list>
#include <thread>

#include <fmt/format.h>

#include "tests/gpu/double/control.hpp"

namespace stretto::gpu_double {
namespace {

struct Group {
  Launch launch;
  Stream* stream = nullptr;
  std::set<const Communicator*> communicators;
};

/// NCCL on one GPU, from its first communicator until all are aborted.
struct Session {
  std::list<Communicator> communicators;
  Post post;
  /// By the thread that made it.
  std::map<std::thread::id, Point> last_launches;
  /// It has returned ncclInProgress.
  std::optional<Group> late;
  Point last_launch;
  Clock launched;
  bool is_silent = false;
  bool is_broken = false;
};

// The machine's lock guards these. An aborter may outlive main(), so they are never destroyed.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
auto& sessions = *new std::map<int, std::shared_ptr<Session>>;
Counts counts;
thread_local std::optional<Group> open_group;

Communicator& communicator_of(ncclComm_t handle) {
  return *reinterpret_cast<Communicator*>(handle);
}

Session& session_here() {
  std::shared_ptr<Session>& session = sessions[current_gpu()];
  if (!session) session = std::make_shared<Session>();
  return *session;
}

Communicator& own_communicator(ncclComm_t handle) {
  Communicator& communicator = communicator_of(handle);
  if (communicator.caller != std::this_thread::get_id()) reject("a second thread called NCCL");
  return communicator;
}

/// As in NCCL, the first launch reads it for good.
bool orders_launches() {
  static const bool is_set = [] {
    const char* value = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return value && std::string_view(value) == "1";
  }();
  return is_set;
}

void expect_settled(const Session& session) {
  if (session.late || !std::ranges::all_of(session.communicators, &Communicator::is_ready)) {
    reject("an NCCL call was made while another is in progress");
  }
}

void put_on_stream(const Machine::Lock& machine, Group group) {
  Stream& stream = *group.stream;
  const std::shared_ptr<Session>& session = sessions.at(stream.gpu);
  stream.is_awaiting_launch = false;
  stream.carries_nccl = true;
  Point& earlier = session->last_launches[std::this_thread::get_id()];
  if (!orders_launches() && earlier.stream &&
      stream.clock.of(earlier.stream->number) < earlier.clock.of(earlier.stream->number)) {
    reject("two NCCL kernels may start in either order, without NCCL_LAUNCH_ORDER_IMPLICIT=1");
  }
  const auto shared = std::make_shared<Group>(std::move(group));
  machine->enqueue(stream, shared->launch.name, shared->launch.accesses,
                   [session, shared, previous = session->last_launch] {
                     if (!Machine::advance(previous)) return false;
                     if (std::ranges::any_of(shared->communicators, &Communicator::is_aborted))
                       return true;
                     return !session->is_silent && shared->launch.run(session->post);
                   });
  earlier = session->last_launch = machine->record(stream);
  session->launched.merge(stream.clock);
}

ncclResult_t start(const Machine::Lock& machine, Group group) {
  if (!group.stream) return ncclSuccess;
  if (machine->tosses_heads()) return put_on_stream(machine, std::move(group)), ncclSuccess;
  ++counts.late_launches;
  group.stream->is_awaiting_launch = true;
  sessions.at(group.stream->gpu)->late = std::move(group);
  return ncclInProgress;
}

bool has_met_all(Communicator& communicator) {
  while (std::cmp_less(communicator.members.size(), communicator.size)) {
    const auto member = look_up(fmt::format("{}-{}", communicator.id, communicator.members.size()));
    if (!member) return false;
    communicator.members.push_back(*member);
  }
  return true;
}

}  // namespace

ncclResult_t add_call(
    ncclComm_t handle, cudaStream_t stream, const std::string& algorithm,
    const std::function<void(const Machine::Lock&, const Communicator&, Launch&)>& describe) {
  const Machine::Lock machine;
  Communicator& communicator = own_communicator(handle);
  expect_settled(session_here());
  if (communicator.connected.insert(algorithm).second) ++counts.connections;
  if (communicator.gpu != current_gpu() || communicator.is_aborted) {
    reject("a communicator was used on another GPU, or after its abort");
  }
  Group alone;
  Group& group = open_group ? *open_group : alone;
  Stream* const own = &stream_of(machine, stream);
  if (group.stream && group.stream != own) reject("a group would make its streams wait together");
  group.stream = own;
  group.communicators.insert(&communicator);
  describe(machine, communicator, group.launch);
  return start(machine, std::move(alone));
}

void fall_silent(int gpu) {
  const Machine::Lock machine;
  sessions.at(gpu)->is_silent = true;
}

void break_network(int gpu) {
  const Machine::Lock machine;
  sessions.at(gpu)->is_broken = true;
}

Counts take_counts() {
  const Machine::Lock machine;
  return std::exchange(counts, {});
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t /*result*/) { return "it broke"; }
const char* ncclGetLastError(ncclComm_t /*handle*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Machine::Lock machine;
  ++counts.communicators;
  *id = {};
  unique_name().copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const Machine::Lock machine;
  Session& session = session_here();
  expect_settled(session);
  if (config->blocking != 0) reject("a blocking communicator could never be aborted");
  const std::string name = fmt::format("{}-{}", id.internal, rank);
  if (look_up(name)) reject("an id or a rank was used twice");
  publish(name, session.post.address());
  *handle = reinterpret_cast<ncclComm_t>(
      &session.communicators.emplace_back(id.internal, current_gpu(), rank, size));
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Machine::Lock machine;
  Session& session = session_here();
  Communicator& communicator = own_communicator(handle);
  ++counts.polls;
  const auto is_late = [&] {
    return session.late && session.late->communicators.contains(&communicator);
  };
  if (machine->tosses_heads()) {
    // A peer may need an earlier kernel, whose event nobody asks for meanwhile.
    if (!communicator.is_ready) Machine::advance(session.last_launch);
    communicator.is_ready = has_met_all(communicator);
    if (is_late()) put_on_stream(machine, *std::exchange(session.late, std::nullopt));
  }
  *state = !communicator.is_ready || is_late() ? ncclInProgress : ncclSuccess;
  if (session.is_broken) *state = ncclRemoteError;
  if (std::getenv(confined_variable)) *state = ncclUnhandledCudaError;
  return ncclSuccess;
}

// The thread that aborts takes NCCL over. The last abort returns once every kernel has ended.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  Machine::Lock machine;
  Communicator& communicator = communicator_of(handle);
  const std::shared_ptr<Session> session = sessions.at(communicator.gpu);
  communicator.caller = std::this_thread::get_id();
  communicator.is_aborted = true;
  ++counts.aborts;
  if (session->late) session->late->stream->is_awaiting_launch = false;
  session->late.reset();
  if (std::ranges::all_of(session->communicators, &Communicator::is_aborted)) {
    machine.wait_until([&] { return Machine::advance(session->last_launch); });
    machine->synchronised({nullptr, session->launched}, "ncclCommAbort");
    sessions.erase(communicator.gpu);
  } else if (!open_group && !Machine::advance(session->last_launch)) {
    reject("an abort outside a group would wait for another communicator's kernel");
  }
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  if (open_group) reject("a group was left open");
  return open_group.emplace(), ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!open_group) return ncclInvalidUsage;
  return start(Machine::Lock(), *std::exchange(open_group, std::nullopt));
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace stretto::gpu_double
