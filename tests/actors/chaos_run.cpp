#include "tests/actors/chaos_run.hpp"

#include <random>

#include <fmt/format.h>

#include "stretto/actors/coordinator/managed_coordinator.hpp"
#include "stretto/launch/hosts/selection.hpp"

namespace stretto::detail {
using namespace control;
using namespace std::chrono_literals;
namespace {

constexpr int max_faults = 4;
constexpr Duration link_timeout = 4s;
constexpr Duration patience = 5min;

// The standard's distributions differ between libraries, and a seed must replay anywhere.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(~seed) {}
  int roll(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }
  template <class List>
  auto& pick(List& list) {
    return list[roll(0, static_cast<int>(list.size()) - 1)];
  }
  Duration up_to(std::chrono::microseconds most) {
    return 1us * roll(0, static_cast<int>(most.count()));
  }

 private:
  std::mt19937_64 random_;
};

Job draw_job(Dice& dice, int faults) {
  Job job{.heartbeat_timeout = 2s, .stall_timeout = 8s, .max_restarts = faults};
  for (int host = dice.roll(1, 4); host > 0; --host) {
    job.offered.push_back({fmt::format("host{}", job.offered.size()), dice.roll(1, 3)});
  }
  const int slots = count_ranks(job.offered);
  const int ranks = dice.roll(std::min(slots, 2), std::min(slots, 6));
  job.hosts = fill_hosts(job.offered, ranks);
  job.rank_multiple = ranks % 2 == 0 ? dice.roll(1, 2) : 1;
  job.min_ranks = dice.roll(0, 3) == 0 ? ranks : 1;
  job.launch_options.start_timeout = 2s;
  return job;
}

class Trial final : public Console {
 public:
  Trial(std::uint64_t seed, const Tampering& tampering)
      : dice_(seed),
        faults_(dice_.roll(1, max_faults)),
        job_(draw_job(dice_, faults_)),
        script_(draw_script(tampering)),
        simulation_(seed, 2 * script_.control_nodes,
                    {.max_latency = 1us + dice_.up_to(3ms), .buffer_sends = dice_.roll(0, 1) == 0}),
        system_(simulation_.loop(0), &simulation_.fabric(0), 0, simulation_.size()) {
    for (int host = 0; host < std::ssize(job_.offered); ++host) {
      hosts_.emplace_back(simulation_, host, tampering.regions(), [this](auto who) -> PlayedRank& {
        generation_ = std::max(generation_, who.node - who.rank);
        return ranks_.emplace_back(simulation_, script_, who, hosts_[who.host].regions,
                                   dice_.up_to(20ms));
      });
      if (dice_.roll(0, 40) == 0) hosts_.back().regions->free = 0;
    }
    coordinator_ = system_.spawn<ManagedCoordinator>(
        coordinator_name, job_, std::ref<Console>(*this), done_,
        [this](int host, const Host& /*where*/) {
          later(dice_.up_to(20ms), [=, this] { hosts_[host].start_agent(script_.beat_interval); });
        });
  }

  // Faults are spaced in events, not in time, so that most fall where most is going on.
  ChaosResult run() {
    const int events_per_run = 400 * count_ranks(job_.hosts);
    if (dice_.roll(0, 3) > 0) simulation_.run_while([&] { return is_running() && taken_.empty(); });
    for (int fault = 0; fault < faults_; ++fault) {
      int events = dice_.roll(0, fault > 0 && dice_.roll(0, 2) == 0 ? 200 : events_per_run);
      simulation_.run_while([&] { return is_running() && events-- > 0; });
      if (is_running() && !ranks_.empty()) strike();
    }
    simulation_.run_while([this] { return is_running(); });
    judge_ending();
    return result_;
  }

 private:
  /// A snapshot, and the hosts that took it, in order, each with its count of wipes.
  struct Taken {
    std::int64_t step = 0;
    int ranks = 0;
    std::vector<std::pair<int, int>> hosts;
  };

  Script draw_script(const Tampering& tampering) {
    const int hosts = static_cast<int>(job_.offered.size());
    // A spare that never starts uses up the numbers of a generation too.
    const int generations = 1 + faults_ + hosts;
    return {.steps = 6,
            .snapshot_every = dice_.roll(1, 2),
            .step_time = dice_.up_to(10ms),
            .beat_interval = beat_interval(job_.heartbeat_timeout),
            .control_nodes = 1 + hosts + (generations * count_ranks(job_.hosts)),
            .wrap = tampering.snapshots,
            .restored = [this](auto& rank, auto step) { judge_restore(rank, step); },
            .saving =
                [this](auto& rank, auto step) {
                  if (is_current(rank)) taken_[step] = {step, rank.identity().size, cast()};
                },
            .saved =
                [this](auto& rank, auto step) {
                  if (is_current(rank) && step > promised_.step) promised_ = taken_.at(step);
                },
            .finished =
                [this](auto& rank, bool is_right) {
                  if (!is_right) offend("the final state is wrong");
                  if (is_current(rank)) finisher_ = generation_;
                }};
  }

  void strike() {
    PlayedRank& rank =
        ranks_[ranks_.size() - dice_.roll(1, std::min(static_cast<int>(ranks_.size()), 6))];
    const int number = dice_.roll(0, 3) > 0 ? rank.identity().host : dice_.pick(hosts_).node() - 1;
    PlayedHost& host = hosts_[number];
    const Duration pause = dice_.roll(0, 1) == 0 ? dice_.up_to(5s) : 2 * patience;
    const auto freeze = [&](PlayedRank& process) {
      process.freeze();
      later(pause, [&process] { process.thaw(); });
    };
    const int kind = dice_.roll(0, 15);
    const std::string who =
        kind < 8 ? fmt::format("node {}", rank.identity().node) : job_.offered[number].name;
    host.is_struck = host.is_struck || (kind >= 8 && kind < 15);
    if (kind < 4) {
      note("kill " + who);
      rank.signal(SIGKILL);
    } else if (kind < 6) {
      note("freeze " + who);
      freeze(rank);
    } else if (kind == 6) {
      note("cut the control link of " + who);
      simulation_.cut(rank.identity().node, coordinator_node);
      // As TCP's spoke does, and the simulator's fabric does not.
      later(link_timeout, [&rank] { rank.end({.status = 1}); });
    } else if (kind == 7) {
      note("cut a data link of " + who);
      const Rank peer = dice_.roll(0, rank.identity().size - 1);
      simulation_.cut(rank.data_node(), rank.data_node() - rank.identity().rank + peer);
    } else if (kind < 11) {
      note("lose " + who);
      simulation_.kill(host.node());
      host.sweep();
    } else if (kind < 14) {
      note((kind == 11 ? "freeze the agent of " : "freeze ") + who);
      simulation_.freeze(host.node());
      later(pause, [this, &host] { simulation_.thaw(host.node()); });
      for (const auto& [unused, process] : host.ranks) {
        if (kind != 11) freeze(*process);
      }
    } else if (kind == 14) {
      note("cut off " + who);
      cut_off(host, number);
    } else {
      note("preempt");
      preempted_ = true;
      coordinator_.send(Interrupt{SIGTERM});
    }
  }

  void cut_off(const PlayedHost& host, int number) {
    simulation_.cut(host.node(), coordinator_node);
    for (const auto& [unused, inside] : host.ranks) {
      simulation_.cut(inside->identity().node, coordinator_node);
      for (const PlayedRank& other : ranks_) {
        if (other.identity().host != number)
          simulation_.cut(inside->data_node(), other.data_node());
      }
    }
  }

  // A file is on its own host and on the next, so it is there unless two neighbours are not.
  void judge_restore(const PlayedRank& rank, std::int64_t step) {
    if (!is_current(rank) || std::exchange(restorer_, generation_) == generation_) return;
    note(fmt::format("{} ranks go on from step {}", rank.identity().size, step));
    const auto present = cast();
    const auto is_gone = [&](std::size_t place) {
      return std::ranges::count(present, promised_.hosts[place % promised_.hosts.size()]) == 0;
    };
    bool is_whole = true;
    bool lacks_host = false;
    for (std::size_t place = 0; place < promised_.hosts.size(); ++place) {
      if (is_gone(place) && is_gone(place + 1)) is_whole = false;
      lacks_host = lacks_host || is_gone(place);
    }
    if (is_whole && step < promised_.step) {
      offend(fmt::format("step {} was lost, though its snapshot was whole", promised_.step));
    }
    const int size = rank.identity().size;
    if (size < job_.min_ranks || size % job_.rank_multiple != 0) offend("a forbidden size");
    promised_ = step > 0 ? taken_.at(step) : Taken{};
    if (step == 0) return;
    ++result_.recoveries;
    result_.recoveries_from_copies += lacks_host ? 1 : 0;
    result_.recoveries_on_fewer += size < promised_.ranks ? 1 : 0;
  }

  void judge_ending() {
    if (const auto error = system_.ended().error())
      return offend("it crashed: " + message_of(error));
    if (!done_.future().ready()) return offend("the job does not end");
    int sound_slots = 0;
    for (std::size_t host = 0; host < hosts_.size(); ++host) {
      if (hosts_[host].is_struck) continue;
      sound_slots += job_.offered[host].ranks;
      for (const auto& [rank, process] : hosts_[host].ranks) {
        if (process->is_running()) offend(fmt::format("rank {} outlives the job", rank));
      }
    }
    const JobResult result = done_.future().get();
    result_.status = result.status;
    if (result.status == 0 && finisher_ != generation_) offend("it succeeded without finishing");
    const bool is_short = sound_slots - (sound_slots % job_.rank_multiple) < job_.min_ranks &&
                          result.report.ends_with("see --min-ranks");
    const bool is_preempted = preempted_ && result.status == 128 + SIGTERM;
    if (result.status != 0 && !is_short && !is_preempted) {
      offend("it gave up for no good reason");
    }
  }

  std::vector<std::pair<int, int>> cast() const {
    std::map<Rank, std::pair<int, int>> by_rank;
    for (const PlayedRank& rank : ranks_) {
      const int host = rank.identity().host;
      if (is_current(rank)) by_rank[rank.identity().rank] = {host, hosts_[host].wipes};
    }
    std::vector<std::pair<int, int>> hosts;
    for (const auto& [rank, host] : by_rank) {
      if (hosts.empty() || hosts.back() != host) hosts.push_back(host);
    }
    return hosts;
  }

  bool is_current(const PlayedRank& rank) const { return rank.generation() == generation_; }
  bool is_running() const {
    return !done_.future().ready() && !system_.ended().ready() &&
           simulation_.now().time_since_epoch() < patience;
  }
  void later(Duration delay, std::function<void()> work) {
    timers_.push_back(simulation_.loop(0).call_at(simulation_.now() + delay, std::move(work)));
  }
  void note(const std::string& what) {
    result_.history +=
        fmt::format("{:.9f} {}\n", to_seconds(simulation_.now().time_since_epoch()), what);
  }
  void offend(const std::string& what) {
    note(what);
    if (!result_.offence) result_.offence = what;
  }

  Future<> print(Channel /*channel*/, std::string text) override {
    if (!text.empty()) note(text.substr(0, text.size() - 1));
    return {};
  }
  void log(Rank /*rank*/, std::string /*bytes*/) override {}

  Dice dice_;
  int faults_;
  Job job_;
  Script script_;
  Simulation simulation_;
  ChaosResult result_;
  Promise<JobResult> done_;
  std::deque<PlayedRank> ranks_;
  std::deque<PlayedHost> hosts_;
  System system_;
  ActorRef<ManagedCoordinator> coordinator_;
  std::vector<Timer> timers_;

  /// The newest generation, and the last that restored and that finished.
  Rank generation_ = 0;
  Rank restorer_ = 0;
  Rank finisher_ = 0;
  std::map<std::int64_t, Taken> taken_;
  /// The newest that some rank was told is safe.
  Taken promised_;
  bool preempted_ = false;
};

}  // namespace

ChaosResult run_chaos(std::uint64_t seed, const Tampering& tampering) {
  return Trial(seed, tampering).run();
}

}  // namespace stretto::detail
