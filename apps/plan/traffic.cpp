#include "apps/plan/traffic.hpp"

#include <algorithm>
#include <numeric>

namespace stretto::detail {
namespace {

/// For each hop of a ring.
constexpr double host_latency_seconds = 2e-6;
constexpr double network_latency_seconds = 10e-6;
/// A pass reads every weight however few its tokens are, which takes as long as this many more.
constexpr double overhead_tokens = 128;

struct Cost {
  double bytes = 0;
  double seconds = 0;

  Cost operator+(const Cost& other) const { return {bytes + other.bytes, seconds + other.seconds}; }
  Cost operator*(double times) const { return {bytes * times, seconds * times}; }
};

/// Groups of `size` ranks that lie `stride` apart. The slowest of them sets the pace.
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
  /// For each microbatch, beside its passes.
  Cost each_round;
  /// Beside the last backward pass.
  Cost last_round;
  /// With the update, beside nothing.
  Cost update;
};

DataTraffic data_traffic(const Portion& portion, const Question& question,
                         const Candidate& candidate, const Link& group, const Link& replicas) {
  const double bytes = question.number_bytes();
  const double gradients = portion.parameters() * question.gradient_bytes;
  const Cost reduce = group.ring(gradients, portion.units) +
                      (replicas.ring(gradients / candidate.shards(), portion.units) * 2);
  const Cost gather = group.ring(portion.in_units * bytes, portion.units);
  const Cost tied = group.ring(portion.tied * bytes, 0);
  if (candidate.cuts_parameters()) return {.each_round = reduce + (gather * 2), .update = tied};
  if (candidate.cuts_gradients()) return {.each_round = reduce, .update = gather + tied};
  return {.last_round = reduce, .update = gather + tied};
}

}  // namespace

Traffic traffic_of(const Question& question, const Candidate& candidate,
                   const std::vector<Portion>& portions, const Flow& flow) {
  const RunLayout& layout = candidate.layout;
  const int tensor = layout.tensor.ranks;
  const int shards = candidate.shards();
  const Link tensor_link(question.cluster, 1, tensor);
  const Link group(question.cluster, tensor, shards);
  const Link replicas(question.cluster, tensor * shards, layout.data_ranks() / shards);
  const Link stage_link(question.cluster, tensor * layout.data_ranks(), layout.pipeline.ranks);

  const auto rounds = static_cast<double>(candidate.rounds(question.global_batch));
  const auto tokens = static_cast<double>(candidate.micro_batch * question.seq_len);
  const double activation =
      tokens * static_cast<double>(question.model.width) * question.number_bytes();
  const Cost hop = stage_link.direct(activation / candidate.sequence_parts());
  const int last_stage = static_cast<int>(flow.held_by_stage.size()) - 1;
  // Half of the sums are in forward. With the sequence split, backward gathers its inputs again.
  const Cost sum = tensor_link.ring(activation, 1) *
                   (2 + (candidate.recompute ? 1 : 0) + (layout.tensor.splits_sequence ? 0.5 : 0));
  const double passes = candidate.recompute ? 4 : 3;

  Traffic traffic;
  double round_seconds = 0;
  double end_seconds = 0;
  for (const Portion& portion : portions) {
    const DataTraffic data = data_traffic(portion, question, candidate, group, replicas);
    const Cost sums = sum * portion.tensor_sums;
    const Cost tie = stage_link.direct(portion.tied / shards * question.gradient_bytes);
    Cost hops;
    for (const StagePortion& each : portion.stages) {
      hops = hops + (hop * (each.stage == 0 || each.stage == last_stage ? 1 : 2));
    }
    const SentParts sent{.data = ((data.each_round * rounds) + data.last_round + data.update).bytes,
                         .pipeline = ((hops * rounds) + tie).bytes,
                         .tensor = sums.bytes * rounds};
    if (sent.total() > traffic.sent.total()) traffic.sent = sent;

    const double pass =
        2 * portion.cost * (tokens + overhead_tokens) / tensor / question.cluster.speeds.flops;
    round_seconds =
        std::max({round_seconds, (pass * passes) + sums.seconds, (data.each_round + hops).seconds});
    const double unhidden = std::max(0., data.last_round.seconds - (pass * (passes - 1)));
    end_seconds = std::max(end_seconds, unhidden + (data.update + tie).seconds);
  }
  if (question.has_shapes()) {
    traffic.step_seconds =
        (flow.length * round_seconds) + (2 * last_stage * hop.seconds) + end_seconds;
  }
  return traffic;
}

}  // namespace stretto::detail
