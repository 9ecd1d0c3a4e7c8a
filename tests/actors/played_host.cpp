#include "tests/actors/played_host.hpp"

#include "stretto/actors/failover/candidate.hpp"

namespace stretto::detail {

using namespace control;

void PlayedCluster::power_off(int host) {
  powered_off.insert(host);
  network.lose_power(host);
  for (PlayedHub& hub : hubs) {
    if (hub.process.host == host) network.kill(hub.process);
  }
  for (PlayedAgent& agent : agents) {
    if (agent.process.host == host) agent.exit();
  }
}

PlayedHub::PlayedHub(PlayedCluster& cluster, int host)
    : process(cluster.network.spawn(host)), port(cluster.network.new_port()), cluster_(cluster) {
  cluster.host_of_port[port] = host;
  open();
}

void PlayedHub::open() {
  ++life_;
  is_coordinating_ = false;
  system_.reset();
  transport_ = cluster_.network.listen(process, port);
  system_.emplace(process.loop, transport_.get(), coordinator_node, max_nodes);
}

void PlayedHub::stand_by() {
  has_agent_ = true;
  const Promise<std::optional<Replica>> outcome;
  system_->spawn<Candidate>(candidate_name, outcome, std::ref(seen_));
  outcome.future().then([this](const std::optional<Replica>& mandate) {
    process.loop.post([this, mandate] { mandate ? coordinate(*mandate) : (open(), stand_by()); });
  });
}

void PlayedHub::coordinate(Replica replica) {
  is_coordinating_ = true;
  const auto start_agent = [this, life = life_](int number, const Host& where) {
    const int host = std::stoi(where.name.substr(4));
    const auto is_in_reach = [=, this] {
      return life == life_ && coordinates() && !cluster_.powered_off.contains(host) &&
             !cluster_.network.is_cut(host, process.host);
    };
    cluster_.network.events.add(cluster_.network.events.now() + cluster_.start_time(), [=, this] {
      if (!is_in_reach()) return;
      cluster_.agents.emplace_back(cluster_, host, number, *this, [=, this](Exit exit) {
        if (is_in_reach()) tell(AgentExited{number, exit});
      });
    });
  };
  const Promise<JobResult> done;
  system_->spawn<ManagedCoordinator>(
      coordinator_name, cluster_.job, std::ref(cluster_.console), done, start_agent,
      ManagedCoordinator::Tenure{std::move(replica), {PlayedCluster::name_of(process.host)}});
  system_->ended().on_ready([this, life = life_, ended = system_->ended()] {
    process.loop.post([=, this] {
      if (life == life_ && ended.error()) cluster_.observer.on_crash(message_of(ended.error()));
    });
  });
  done.future().then([this](const JobResult& result) {
    if (!result.is_deposed) cluster_.observer.on_result(result);
    process.loop.post([this] { has_agent_ ? (open(), stand_by()) : exit(); });
  });
}

void PlayedHub::lose_agent() {
  has_agent_ = false;
  process.loop.post([this] { is_coordinating_ ? void() : exit(); });
}

void PlayedHub::exit() {
  cluster_.network.kill(process);
  if (on_exit) on_exit();
}

PlayedAgent::PlayedAgent(PlayedCluster& cluster, int host, int number, const PlayedHub& hub,
                         std::function<void(Exit)> on_exit)
    : process(cluster.network.spawn(host)),
      number(number),
      regions(cluster.observer.make_regions()),
      allegiance{.heartbeat_timeout = cluster.job.heartbeat_timeout},
      cluster_(cluster),
      id_(cluster.agents_started++),
      hub_port_(hub.port),
      on_exit_(std::move(on_exit)) {
  if (cluster.job.is_detached) {
    standby_ = &cluster.hubs.emplace_back(cluster, host);
    standby_->on_exit = [this] { on_exit_({.status = agent_gone_status}); };
    standby_->stand_by();
    allegiance.standby_port = standby_->port;
  }
  serve();
}

void PlayedAgent::serve() {
  system_.reset();
  const Rank node = RankMap::node_of_agent(number);
  link_ = cluster_.network.connect(process, hub_port_, node);
  system_.emplace(process.loop, link_.get(), node, max_nodes);
  const Promise<Parting> parted;
  if (standby_) {
    system_->spawn<Follower>("follower", std::ref(allegiance), std::ref<Machine>(*this), parted);
  } else {
    system_->spawn<Agent>(agent_name, std::ref(*this), cluster_.script.beat_interval, parted);
  }
  system_->ended().on_ready([this, parted = parted.future(), ended = system_->ended()] {
    process.loop.post([=, this] {
      if (!parted.ready() && ended.error()) cluster_.observer.on_crash(message_of(ended.error()));
    });
  });
  parted.future().then([this](Parting parting) {
    process.loop.post([this, parting] {
      const auto standby = allegiance.next_standby(parting, process.loop.now());
      if (!standby) return exit();
      system_.reset();
      sweep();
      hub_port_ = standby->port;
      serve();
    });
  });
}

void PlayedAgent::exit() {
  if (process.is_dead) return;
  sweep();
  cluster_.network.kill(process);
  standby_ ? standby_->lose_agent() : on_exit_({.status = 1});
}

HostFacts PlayedAgent::facts() const {
  return {.address = PlayedCluster::name_of(process.host),
          .hub_address = PlayedCluster::name_of(cluster_.host_of_port.at(hub_port_)),
          .standby_port = allegiance.standby_port};
}

void PlayedAgent::keep_snapshots(int count) {
  if (count == 0) ++wipes;
  regions->regions.resize(count == 0 ? 0 : std::max(regions->count(), count * regions_per_rank));
}

Future<Exit> PlayedAgent::start(Rank rank, Rank node, const Command& command) {
  const int size = std::stoi(command.variables.at("WORLD_SIZE"));
  PlayedRank& started = cluster_.ranks.emplace_back(
      cluster_.network, cluster_.script,
      PlayedRank::Identity{rank, size, node, process.host, id_, hub_port_}, regions,
      cluster_.start_time());
  ranks[rank] = &started;
  cluster_.observer.on_start(started);
  return started.exit();
}

Future<std::string> PlayedAgent::read(Rank rank, Channel /*channel*/) {
  return ranks.at(rank)->exit().then([](Exit) { return std::string(); });
}

void PlayedAgent::signal(int number) {
  for (const auto& [rank, each] : ranks) each->signal(number);
}

}  // namespace stretto::detail
