// Hardware that fails while every process lives and beats: a data path that carries nothing, or a
// GPU that has stopped. A rank reports what it suspects, and the OutageDetector, which runs beside
// the coordinator, rules out the harmless causes.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "stretto/actors/rank_map.hpp"
#include "stretto/runtime/actor.hpp"

namespace stretto::detail::inline actors {

constexpr const char* outage_detector_name = "outage detector";

/// A rank reports a silence of this length, so that it is named within the heartbeat timeout.
Duration silence_to_report(Duration heartbeat_timeout);

struct Outage {
  enum class Kind : std::uint8_t { broken_path, stopped_gpu, wrong_results };

  Kind kind = Kind::broken_path;
  std::string report;
  /// Doing without any one of these ranks may mend it. The likeliest comes first.
  std::vector<Rank> suspects;
};

/// Sent again after each beat, for as long as the silence lasts.
struct Silence {
  /// Without one, it is that of the sender's GPU.
  std::optional<Rank> peer;
  Duration length{};
};

/// On a rank's control thread: answers for the rank's side of its links.
class LinkWitness : public Actor {
 public:
  static constexpr const char* name = "link witness";
  /// See WatchedLinks::has_been_sending.
  struct Testify {
    Rank peer = 0;
    Duration silence{};
    using Reply = bool;
  };
  using Accepts = Messages<Testify>;

  explicit LinkWitness(std::function<Future<bool>(Testify)> ask) : ask_(std::move(ask)) {}
  Future<bool> handle(Testify question);

 private:
  std::function<Future<bool>(Testify)> ask_;
};

/// On a rank's control thread: asks the GPU for a sign of life after each beat.
class GpuWatcher : public Actor {
 public:
  /// `probe` is as gpu_probe() gives it. `fail` gets what that throws.
  GpuWatcher(std::function<bool()> probe, Duration heartbeat_timeout,
             std::function<void(std::exception_ptr)> fail)
      : probe_(std::move(probe)), heartbeat_timeout_(heartbeat_timeout), fail_(std::move(fail)) {}

 private:
  void on_start() override { supervise(watch()); }
  Future<> watch();

  std::function<bool()> probe_;
  Duration heartbeat_timeout_;
  std::function<void(std::exception_ptr)> fail_;
};

class OutageDetector : public Actor {
 public:
  using Accepts = Messages<Silence>;

  /// `rank_map` is the coordinator's, and must outlive this actor.
  OutageDetector(const RankMap& rank_map, Duration heartbeat_timeout,
                 std::function<void(const Outage&)> report)
      : rank_map_(rank_map), heartbeat_timeout_(heartbeat_timeout), report_(std::move(report)) {}

  Future<> handle(Silence silence);

 private:
  /// What has been confirmed in the last beat.
  struct Findings {
    Rank first_node = 0;
    Duration silence{};
    std::set<std::pair<Rank, Rank>> paths;
    std::set<Rank> gpus;
    Timer conclusion;
  };

  Future<bool> is_path_broken(Rank from, Rank to, Duration silence);
  /// False while some rank's program keeps others waiting, since their GPUs then wait in NCCL.
  Future<bool> may_blame_gpus();
  Outage of_paths(const Findings& findings) const;
  Outage of_gpus(const Findings& findings) const;
  void conclude();

  const RankMap& rank_map_;
  Duration heartbeat_timeout_;
  std::function<void(const Outage&)> report_;
  /// The questions that are open, by the two ends of their link.
  std::set<std::pair<Rank, Rank>> asked_;
  Future<bool> gpu_verdict_ = make_ready_future(false);
  std::optional<Findings> findings_;
};

}  // namespace stretto::detail::inline actors
