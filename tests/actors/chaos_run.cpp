#include "tests/actors/chaos_run.hpp"

#include <random>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/actors/coordinator/managed_coordinator.hpp"
#include "stretto/launch/hosts/selection.hpp"

namespace stretto::detail {
using namespace control;
using namespace std::chrono_literals;
namespace {

constexpr int max_faults = 4;
constexpr int most_hosts = 5;
/// It runs no ranks.
constexpr int login_host = most_hosts;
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

Job draw_job(Dice& dice, int faults, bool is_detached) {
  Job job{.heartbeat_timeout = 2s, .stall_timeout = 8s, .max_restarts = faults};
  job.launch_options.start_timeout = 2s;
  if (is_detached) {
    for (int host = dice.roll(0, 2) == 0 ? dice.roll(1, 5) : 3; host > 0; --host) {
      job.hosts.push_back({PlayedCluster::name_of(static_cast<int>(job.hosts.size())),
                           dice.roll(0, 4) == 0 ? 2 : 1});
    }
    job.max_restarts = 20;
    job.min_ranks = 1;
    job.most_ranks = 2 * most_hosts;
    job.is_detached = true;
    return job;
  }
  for (int host = dice.roll(1, 4); host > 0; --host) {
    job.offered.push_back(
        {PlayedCluster::name_of(static_cast<int>(job.offered.size())), dice.roll(1, 3)});
  }
  const int slots = count_ranks(job.offered);
  const int ranks = dice.roll(std::min(slots, 2), std::min(slots, 6));
  job.hosts = fill_hosts(job.offered, ranks);
  job.rank_multiple = ranks % 2 == 0 ? dice.roll(1, 2) : 1;
  job.min_ranks = dice.roll(0, 3) == 0 ? ranks : 1;
  return job;
}

// A detached job of three hosts or more must outlive any one fault, and lose no step. So some
// trials wait for it to be whole again before each. In the others faults overlap, and it may end,
// but it must never be in two places.
class Trial final : public Console {
 public:
  Trial(std::uint64_t seed, bool is_detached, const Tampering& tampering)
      : dice_(seed),
        faults_(dice_.roll(1, max_faults)),
        job_(draw_job(dice_, faults_, is_detached)),
        is_one_at_a_time_(is_detached && job_.hosts.size() >= 3 && dice_.roll(0, 1) == 0),
        script_(draw_script(tampering)),
        network_(seed,
                 {.max_latency = 1us + dice_.up_to(3ms), .buffer_sends = dice_.roll(0, 1) == 0},
                 link_timeout),
        cluster_(network_, job_, script_, *this,
                 {[this, make = tampering.regions] {
                    auto regions = make();
                    if (!job_.is_detached && dice_.roll(0, 40) == 0) regions->free = 0;
                    return regions;
                  },
                  [this](const PlayedRank& rank) { judge_start(rank); },
                  [this](const JobResult& result) { judge_result(result); },
                  [this](const std::string& why) { offend("it crashed: " + why); }}) {
    const int host = is_detached && dice_.roll(0, 2) > 0 ? 0 : login_host;
    cluster_.hubs.emplace_back(cluster_, host).coordinate({});
  }

  // Faults are spaced in events, not in time, so that most fall where most is going on.
  ChaosResult run() {
    const int events_per_run = (job_.is_detached ? 1000 : 400) * count_ranks(job_.hosts);
    if (job_.is_detached || dice_.roll(0, 3) > 0) run_while([&] { return taken_.empty(); });
    for (int fault = 0; fault < faults_; ++fault) {
      if (is_one_at_a_time_) {
        // With no disk it may have declined a resize, and be left on two hosts.
        run_while([this] { return !is_whole() && network_.events.now() < last_trouble_ + 30s; });
        if (!is_whole()) break;
      }
      // A resize is no fault, and one may fall into it.
      const bool edits = job_.is_detached && dice_.roll(0, 2) == 0;
      if (edits) edit_hostfile();
      int events = dice_.roll(0, !edits && dice_.roll(0, 2) == 0 ? 200 : events_per_run);
      run_while([&] { return events-- > 0; });
      // An earlier edit may have taken effect meanwhile, before a lost host is back.
      if (is_one_at_a_time_ && cast().size() < 3) break;
      if (is_running() && !cluster_.ranks.empty()) strike();
    }
    if (job_.is_detached) script_.steps = (taken_.empty() ? 0 : taken_.rbegin()->first) + 5;
    run_while([] { return true; });
    judge_ending();
    return result_;
  }

 private:
  /// A snapshot, and the agents that took it, in order, each with its count of wipes.
  struct Taken {
    std::int64_t step = 0;
    int ranks = 0;
    std::vector<std::pair<int, int>> hosts;
    Rank generation = 0;
    TimePoint began;
  };

  Script draw_script(const Tampering& tampering) {
    return {.steps = job_.is_detached ? INT64_MAX : 6,
            .snapshot_every = dice_.roll(1, 2),
            .step_time = job_.is_detached ? 200ms + dice_.up_to(500ms) : dice_.up_to(10ms),
            .beat_interval = beat_interval(job_.heartbeat_timeout),
            .wrap = tampering.snapshots,
            .restored = [this](auto& rank, auto step) { judge_restore(rank, step); },
            .saving =
                [this](auto& rank, auto step) {
                  if (is_current(rank))
                    taken_[step] = {step, rank.identity().size, cast(), generation_,
                                    network_.events.now()};
                },
            .saved =
                [this](auto& rank, auto step) {
                  if (is_current(rank) && step >= promised_.step) promised_ = taken_.at(step);
                },
            .finished =
                [this](auto& rank, bool is_right) {
                  if (!is_right) offend("the final state is wrong");
                  if (is_current(rank)) finisher_ = generation_;
                }};
  }

  // What befalls the job.

  PlayedHub* coordinator() {
    for (PlayedHub& hub : cluster_.hubs | std::views::reverse) {
      if (hub.coordinates()) return &hub;
    }
    return nullptr;
  }

  void edit_hostfile() {
    std::vector<Host> hosts;
    for (int host = 0; host < most_hosts; ++host) {
      const bool is_in_use =
          std::ranges::count(job_.hosts, PlayedCluster::name_of(host), &Host::name);
      if (dice_.roll(0, 3) >= (is_in_use ? 1 : 3) ||
          (is_one_at_a_time_ && hosts.size() + most_hosts - host <= 3))
        hosts.push_back({PlayedCluster::name_of(host), dice_.roll(1, 2)});
    }
    // A host that has failed may not be back yet, and two hosts cannot outlive a loss.
    const auto is_sound = [&](const Host& each) {
      return !struck_.contains(std::stoi(each.name.substr(4)));
    };
    if (is_one_at_a_time_ && std::ranges::count_if(hosts, is_sound) < 3) return;
    note(fmt::format("offer {} hosts", hosts.size()));
    if (PlayedHub* const hub = coordinator()) hub->tell(OfferHosts{hosts});
  }

  void strike() {
    std::deque<PlayedRank>& ranks = cluster_.ranks;
    PlayedRank& rank =
        ranks[ranks.size() - dice_.roll(1, std::min(static_cast<int>(ranks.size()), 6))];
    // A detached job goes on until the faults are over, so each must end.
    const Duration pause = job_.is_detached        ? dice_.up_to(12s)
                           : dice_.roll(0, 1) == 0 ? dice_.up_to(5s)
                                                   : 2 * patience;
    const int kind =
        job_.is_detached && dice_.roll(0, 2) > 0 ? dice_.roll(8, 21) : dice_.roll(0, 15);
    if (kind < 8) return strike_rank(rank, kind, pause);
    PlayedHub* const hub = coordinator();
    if (kind == 15 && (!job_.is_detached || dice_.roll(0, 3) == 0)) {
      note("preempt");
      preempted_ = true;
      return hub ? hub->tell(Interrupt{SIGTERM}) : void();
    }
    if (kind >= 20 && hub) {
      note(kind == 20 ? "kill the coordinator" : "freeze the coordinator");
      return kind == 20 ? network_.kill(hub->process) : freeze(hub->process, pause);
    }
    const int host = job_.is_detached && hub && dice_.roll(0, 1) == 0 ? hub->process.host
                     : dice_.roll(0, 3) > 0
                         ? rank.identity().host
                         : dice_.roll(0, static_cast<int>(job_.pool().size()) - 1);
    strike_host(host, kind, pause);
  }

  void strike_rank(PlayedRank& rank, int kind, Duration pause) {
    const std::string who = fmt::format("node {}", rank.identity().node);
    if (kind < 4) {
      note("kill " + who);
      rank.signal(SIGKILL);
    } else if (kind < 6) {
      note("freeze " + who);
      freeze(rank, pause);
    } else if (kind == 6) {
      note("cut the control link of " + who);
      rank.cut_control_link();
      if (is_one_at_a_time_) later(link_timeout, [] {});
    } else {
      note("cut a data link of " + who);
      rank.cut_data_link(dice_.roll(0, rank.identity().size - 1));
    }
  }

  void strike_host(int host, int kind, Duration pause) {
    const std::string who = PlayedCluster::name_of(host);
    struck_.insert(host);
    if (kind == 14 || kind == 15 || kind == 16) {
      // Some hosts are parted from the rest, or two from each other.
      std::set<int> side{host};
      if (kind == 15 && !is_one_at_a_time_) side.insert(dice_.roll(0, login_host));
      const int only = kind == 16 ? dice_.roll(0, login_host) : -1;
      note(fmt::format("cut off {} from {} for {:.3f} s", side, only, to_seconds(pause)));
      for (const int inside : side) {
        for (int other = 0; other <= login_host; ++other) {
          if (side.contains(other) || (only >= 0 && other != only)) continue;
          network_.cut(inside, other);
          later(pause, [=, this] { network_.mend(inside, other); });
        }
      }
      return;
    }
    if (kind > 16) {
      note(fmt::format("power off {} for {:.3f} s", who, to_seconds(pause)));
      cluster_.power_off(host);
      return later(pause, [this, host] { cluster_.powered_off.erase(host); });
    }
    note((kind < 11 ? "lose " : kind == 11 ? "freeze the agent of " : "freeze ") + who);
    if (kind >= 11) were_frozen_.insert(host);
    if (kind < 11 && !job_.is_detached) cluster_.powered_off.insert(host);
    for (PlayedAgent& agent : cluster_.agents) {
      if (agent.process.host != host) continue;
      kind < 11 ? agent.exit() : freeze(agent.process, pause);
      for (const auto& [unused, rank] : agent.ranks) {
        if (kind > 11) freeze(*rank, pause);
      }
    }
    for (PlayedHub& hub : cluster_.hubs) {
      if (kind > 11 && hub.process.host == host) freeze(hub.process, pause);
    }
  }

  void freeze(PlayedRank& rank, Duration pause) {
    rank.freeze();
    later(pause, [&rank] { rank.thaw(); });
  }

  void freeze(PlayedNetwork::Process& process, Duration pause) {
    process.loop.freeze();
    later(pause, [&process] { process.is_dead ? void() : process.loop.thaw(); });
  }

  /// Every fault is over, and the job has a snapshot on three hosts or more, which are all voters.
  bool is_whole() {
    if (under_way_ > 0 || promised_.generation != generation_ || promised_.hosts.size() < 3 ||
        promised_.step <= restored_) {
      return false;
    }
    const auto is_settled = [&](const std::pair<int, int>& host) {
      const PlayedAgent& agent = cluster_.agents[host.first];
      const std::optional<Replica>& replica = agent.allegiance.replica;
      return !agent.process.is_dead && replica && replica->electorates.size() == 1 &&
             replica->voters.size() >= promised_.hosts.size() &&
             agent.allegiance.renewed_at > last_trouble_;
    };
    return promised_.began > last_trouble_ && std::ranges::all_of(promised_.hosts, is_settled);
  }

  // What it must do.

  // A frozen agent cannot end its ranks. They lose their coordinator, and the folder has a lock.
  void judge_start(const PlayedRank& started) {
    generation_ = std::max(generation_, started.generation());
    if (!job_.is_detached) return;
    for (const PlayedRank& other : cluster_.ranks) {
      if (other.is_running() && other.generation() != started.generation() &&
          !were_frozen_.contains(other.identity().host) &&
          !were_frozen_.contains(started.identity().host)) {
        offend("two generations run at once");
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
    if ((is_whole || is_one_at_a_time_) && step < promised_.step) {
      offend(fmt::format("step {} was lost, though its snapshot was whole", promised_.step));
    }
    const int size = rank.identity().size;
    if (size < job_.min_ranks || size % job_.rank_multiple != 0) offend("a forbidden size");
    restored_ = step;
    promised_ = step > 0 ? taken_.at(step) : Taken{};
    if (step == 0) return;
    ++result_.recoveries;
    result_.recoveries_from_copies += lacks_host ? 1 : 0;
    result_.recoveries_on_fewer += size < promised_.ranks ? 1 : 0;
  }

  void judge_result(const JobResult& result) {
    if (ending_ && ending_->status != result.status) offend("it has ended in two ways");
    if (result.status == 0 && finisher_ != generation_) offend("it succeeded without finishing");
    ending_ = result;
  }

  void judge_ending() {
    if (result_.offence) return;
    if (job_.is_detached && has_processes()) return offend("the job does not end");
    if (!ending_) {
      result_.status = 1;
      // The coordinator may have been lost as it told the agents how the job has ended.
      const bool is_told = std::ranges::any_of(cluster_.agents, [](const PlayedAgent& each) {
        return each.allegiance.final_status == 0 || each.allegiance.final_status == 128 + SIGTERM;
      });
      if (!job_.is_detached || (is_one_at_a_time_ && !is_told)) offend("the job has no end");
      return;
    }
    int sound_slots = 0;
    for (int host = 0; host < std::ssize(job_.pool()); ++host) {
      if (!struck_.contains(host)) sound_slots += job_.pool()[host].ranks;
    }
    for (const PlayedRank& rank : cluster_.ranks) {
      if (rank.is_running() && !struck_.contains(rank.identity().host))
        offend(fmt::format("rank {} outlives the job", rank.identity().rank));
    }
    const JobResult result = ending_.value();
    result_.status = result.status;
    const bool is_short =
        result.report.ends_with("see --min-ranks") && !is_one_at_a_time_ &&
        (job_.is_detached || sound_slots - (sound_slots % job_.rank_multiple) < job_.min_ranks);
    const bool is_preempted = preempted_ && result.status == 128 + SIGTERM;
    if (result.status != 0 && !is_short && !is_preempted) {
      offend("it gave up for no good reason");
    }
  }

  std::vector<std::pair<int, int>> cast() const {
    std::map<Rank, std::pair<int, int>> by_rank;
    for (const PlayedRank& rank : cluster_.ranks) {
      const int agent = rank.identity().agent;
      if (is_current(rank)) by_rank[rank.identity().rank] = {agent, cluster_.agents[agent].wipes};
    }
    std::vector<std::pair<int, int>> hosts;
    for (const auto& [rank, host] : by_rank) {
      if (hosts.empty() || hosts.back() != host) hosts.push_back(host);
    }
    return hosts;
  }

  bool is_current(const PlayedRank& rank) const { return rank.generation() == generation_; }

  bool has_processes() const {
    const auto lives = [](const auto& each) { return !each.process.is_dead; };
    return std::ranges::any_of(cluster_.hubs, lives) || std::ranges::any_of(cluster_.agents, lives);
  }

  bool is_running() const {
    return !result_.offence && (job_.is_detached ? has_processes() : !ending_) &&
           network_.events.now().time_since_epoch() < patience;
  }

  void run_while(const std::function<bool()>& waits) {
    while (is_running() && waits() && network_.events.step()) {
    }
  }

  /// Ends a fault.
  void later(Duration delay, std::function<void()> work) {
    ++under_way_;
    network_.events.add(network_.events.now() + delay, [this, work = std::move(work)] {
      --under_way_;
      last_trouble_ = network_.events.now();
      work();
    });
  }

  void note(const std::string& what) {
    last_trouble_ = network_.events.now();
    result_.history +=
        fmt::format("{:.9f} {}\n", to_seconds(last_trouble_.time_since_epoch()), what);
  }

  void offend(const std::string& what) {
    note(what);
    if (!result_.offence) result_.offence = what;
  }

  Future<> print(Channel /*channel*/, std::string text) override {
    if (text.empty()) return {};
    result_.resizes += text.find("resizing after") != text.npos ? 1 : 0;
    result_.takeovers += text.ends_with("coordinates the job now\n") ? 1 : 0;
    note(text.substr(0, text.size() - 1));
    return {};
  }

  void log(Rank /*rank*/, std::string /*bytes*/) override {}

  Dice dice_;
  int faults_;
  Job job_;
  bool is_one_at_a_time_;
  Script script_;
  ChaosResult result_;
  std::optional<JobResult> ending_;
  /// The newest generation, and the last that restored and that finished.
  Rank generation_ = 0;
  Rank restorer_ = 0;
  Rank finisher_ = 0;
  std::int64_t restored_ = 0;
  std::map<std::int64_t, Taken> taken_;
  /// The newest that some rank was told is safe.
  Taken promised_;
  bool preempted_ = false;
  /// The hosts that a fault has hit as a whole, so that the job may give up on them.
  std::set<int> struck_;
  std::set<int> were_frozen_;
  int under_way_ = 0;
  TimePoint last_trouble_;
  PlayedNetwork network_;
  PlayedCluster cluster_;
};

}  // namespace

ChaosResult run_chaos(std::uint64_t seed, bool is_detached, const Tampering& tampering) {
  return Trial(seed, is_detached, tampering).run();
}

}  // namespace stretto::detail
