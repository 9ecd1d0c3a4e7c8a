#include "apps/plan/traffic.hpp"

#include <algorithm>
#include <numeric>

#include "apps/plan/memory.hpp"

namespace stretto::detail::inline apps {
namespace {

/// For each hop of a ring.
constexpr double host_latency_seconds = 2e-6;
constexpr double network_latency_seconds = 10e-6;
/// A pass reads every weight however few its tokens are, which takes as long as this many more
/// tokens would.
constexpr double overhead_tokens = 128;

struct Cost {
  double bytes = 0;
  double seconds = 0;

  Cost operator+(const Cost& other) const { return {bytes + other.bytes, seconds + other.seconds}; }
  Cost operator*(double times) const { return {bytes * times, seconds * times}; }
};

/// Groups of `size` ranks that lie `stride` apart. The slowest of them decides the time.
class Link {
 public:
  Link(const Hardware& cluster, int stride, int size) : size_(size) {
    const int on_one_host = std::gcd(cluster.ranks_per_host, stride * size);
    const bool crosses = on_one_host < stride * size;
    const auto& [flops, host, network] = cluster.speeds;
    latency_ = crosses ? network_latency_seconds : host_latency_seconds;
    direct_speed_ = crosses ? network : host;
    // A ring leaves each host once, so the members there pool their shares of the network.
    ring_speed_ = std::min(host, direct_speed_ * std::max(on_one_host / stride, 1));
  }

  /// All-gathers or reduce-scatters of that many bytes in all. An all-reduce is one of each.
  Cost ring(double bytes, double calls) const {
    const double sent = bytes * (size_ - 1) / size_;
    return {sent, (sent / ring_speed_) + (calls * (size_ - 1) * latency_)};
  }
  Cost direct(double bytes) const {
    return size_ == 1 || bytes == 0 ? Cost{} : Cost{bytes, (bytes / direct_speed_) + latency_};
  }

 private:
  double size_;
  double latency_ = 0;
  double direct_speed_ = 0;
  double ring_speed_ = 0;
};

struct DataTraffic {
  /// For each microbatch. It overlaps with that microbatch's passes.
  Cost each_round;
  /// It overlaps with the last backward pass.
  Cost last_round;
  /// It comes with the update, and overlaps with nothing.
  Cost update;
};

DataTraffic data_traffic(const ModelPart& model_part, const PlanRequest& request,
                         const CandidateLayout& candidate, const Link& group,
                         const Link& replicas) {
  const double bytes = request.number_bytes();
  const double gradients = model_part.parameters() * request.reduced_bytes();
  const Cost reduce = group.ring(gradients, model_part.units);
  const Cost cross = replicas.ring(gradients / candidate.shards(), model_part.units) * 2;
  const Cost tied = group.ring(model_part.tied * bytes, 0);
  if (candidate.cuts_parameters()) {
    const Cost gather =
        group.ring(model_part.in_units * request.gathered_bytes(), model_part.units);
    return {.each_round = reduce + (gather * 2), .last_round = cross, .update = tied};
  }
  const Cost update = group.ring(model_part.in_units * bytes, model_part.units) + tied;
  if (candidate.cuts_gradients()) return {reduce, cross, update};
  return {.last_round = reduce + cross, .update = update};
}

/// The share of fsdp's traffic that automatic sharding leaves, and of the forward that it repeats.
std::pair<double, double> shares_of(const AutoChoice& chosen) {
  const auto& [units, choices] = chosen;
  const double most = sent_bytes(units, leanest(units));
  double all = 0;
  double repeated = 0;
  for (std::size_t index = 0; index < units.size(); ++index) {
    all += units[index].forward_seconds;
    if (choices[index].recomputes) repeated += units[index].forward_seconds;
  }
  return {most > 0 ? sent_bytes(units, choices) / most : 1, all > 0 ? repeated / all : 0};
}

}  // namespace

Traffic traffic_of(const PlanRequest& request, const CandidateLayout& candidate,
                   const std::vector<ModelPart>& model_parts, const ScheduleStats& stats) {
  const RunLayout& layout = candidate.layout;
  const int tensor = layout.tensor.ranks;
  const int shards = candidate.shards();
  const Link tensor_link(request.cluster, 1, tensor);
  const Link group(request.cluster, tensor, shards);
  const Link replicas(request.cluster, tensor * shards, layout.data_ranks() / shards);
  const Link stage_link(request.cluster, tensor * layout.data_ranks(), layout.pipeline.ranks);

  const auto rounds = static_cast<double>(candidate.rounds(request.global_batch));
  const auto tokens = static_cast<double>(candidate.micro_batch * request.seq_len);
  const double activation =
      tokens * static_cast<double>(request.model.width) * request.number_bytes();
  const Cost hop = stage_link.direct(activation / candidate.sequence_parts());
  const int last_stage = static_cast<int>(stats.in_flight_by_stage.size()) - 1;
  // Half of the all-reduces are in forward. With the sequence split, backward gathers its inputs
  // again.
  const Cost sum = tensor_link.ring(activation, 1) *
                   (2 + (candidate.recompute ? 1 : 0) + (layout.tensor.splits_sequence ? 0.5 : 0));

  Traffic traffic;
  double round_seconds = 0;
  double end_seconds = 0;
  for (const ModelPart& model_part : model_parts) {
    DataTraffic data = data_traffic(model_part, request, candidate, group, replicas);
    double passes = candidate.recompute ? 4 : 3;
    if (candidate.sharding == Sharding::automatic) {
      const auto [sent, repeated] =
          shares_of(auto_choice_of(model_part, request, candidate, stats));
      data.each_round = data.each_round * sent;
      passes += repeated;
    }
    const Cost sums = sum * model_part.tensor_all_reduces;
    const Cost tie = stage_link.direct(model_part.tied / shards * request.gradient_bytes);
    Cost hops;
    for (const StagePart& each : model_part.stages) {
      hops = hops + (hop * (each.stage == 0 || each.stage == last_stage ? 1 : 2));
    }
    const SentParts sent{.data = ((data.each_round * rounds) + data.last_round + data.update).bytes,
                         .pipeline = ((hops * rounds) + tie).bytes,
                         .tensor = sums.bytes * rounds};
    if (sent.total() > traffic.sent.total()) traffic.sent = sent;

    const double pass =
        2 * model_part.cost * (tokens + overhead_tokens) / tensor / request.cluster.speeds.flops;
    round_seconds =
        std::max({round_seconds, (pass * passes) + sums.seconds, (data.each_round + hops).seconds});
    const double unhidden = std::max(0., data.last_round.seconds - (pass * (passes - 1)));
    end_seconds = std::max(end_seconds, unhidden + (data.update + tie).seconds);
  }
  if (request.has_shapes()) {
    traffic.step_seconds =
        (stats.length * round_seconds) + (2 * last_stage * hop.seconds) + end_seconds;
  }
  return traffic;
}

}  // namespace stretto::detail::inline apps
