#include "stretto/training/publishing/subscriber.hpp"

#include <algorithm>
#include <atomic>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/strategies/engine/state.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/tensors/torch_internals.hpp"
#include "stretto/training/publishing/version_server.hpp"

namespace stretto {
namespace {

using detail::PublishedPiece;
using detail::Slice;
using detail::StateTensor;
using detail::VersionIndex;
using detail::VersionServer;

/// Even a pull with no time to wait gives the learners this long to answer.
constexpr Duration least_wait = std::chrono::milliseconds(250);
/// In place of a version, these tell the ranks that pull together why one of them has given up.
constexpr std::int64_t has_timed_out = -2;
constexpr std::int64_t has_failed = -3;

/// One learner's part of a tensor, by the learner's place and the piece's.
using PieceAddress = std::pair<std::size_t, std::size_t>;

/// A version that every learner holds for this reader.
struct HeldVersion {
  const PublishedPiece& at(PieceAddress address) const {
    return indices[address.first].pieces[address.second];
  }

  /// Throws UsageError if there is no such tensor.
  const std::vector<PieceAddress>& pieces_of(const std::string& name) const {
    const auto found = by_name.find(name);
    if (found != by_name.end()) return found->second;
    throw UsageError(fmt::format("the learners publish no {:?}; their names are such as {:?}", name,
                                 by_name.empty() ? "" : by_name.begin()->first));
  }

  std::vector<VersionIndex> indices;
  std::map<std::string, std::vector<PieceAddress>> by_name;
};

/// What has arrived of one piece, for one of the wanted tensors.
struct Arrival {
  std::size_t wanted = 0;
  Slice source;
  at::Tensor elements;
};

StateTensor wanted_for(const detail::PullTarget& target, const HeldVersion& held) {
  const at::Tensor values = target.tensor.variable_data();
  StateTensor wanted{target.name, values.sizes().vec(), Slice::whole(values.numel())};
  if (target.part) {
    const std::vector<std::int64_t>& whole = held.at(held.pieces_of(target.name).front()).shape;
    const auto [given, start] = *target.part;
    const std::int64_t dimension = given < 0 ? given + values.dim() : given;
    if (dimension < 0 || dimension >= values.dim() || std::ssize(whole) != values.dim() ||
        start < 0 || start + values.size(dimension) > whole[dimension]) {
      throw UsageError(
          fmt::format("{:?} has the shape {}, and so no part {} from {} in dimension {}",
                      target.name, whole, wanted.shape, start, given));
    }
    const std::int64_t inner = c10::multiply_integers(values.sizes().slice(dimension + 1));
    wanted.shape[dimension] = whole[dimension];
    if (values.numel() > 0) {
      wanted.slice = {start * inner, values.size(dimension) * inner, whole[dimension] * inner, 0,
                      values.numel()};
    }
  }
  if (values.is_contiguous()) {
    wanted.values = values.view(-1);
  } else {
    wanted.values = at::empty({values.numel()}, values.options());
    wanted.assign = [values](const at::Tensor& loaded) { values.copy_(loaded.view_as(values)); };
  }
  return wanted;
}

void store(const std::vector<StateTensor>& wanted, const std::vector<Arrival>& arrivals) {
  for (const Arrival& arrival : arrivals) {
    const StateTensor& tensor = wanted[arrival.wanted];
    // Stretches that lie together here are copied as one.
    detail::Range place;
    std::int64_t copied = 0;
    const auto copy = [&] {
      place.of(tensor.values).copy_(arrival.elements.narrow(0, copied, place.count));
      copied += place.count;
    };
    detail::for_each_overlap(arrival.source, tensor.slice,
                             [&](std::int64_t, std::int64_t at, std::int64_t count) {
                               if (at != place.end()) {
                                 copy();
                                 place = {at, 0};
                               }
                               place.count += count;
                             });
    copy();
  }
  for (const StateTensor& tensor : wanted) {
    if (!tensor.assign) continue;
    const bool is_whole = tensor.slice.count == c10::multiply_integers(tensor.shape);
    tensor.assign(is_whole ? tensor.values.view(tensor.shape) : tensor.values);
  }
}

}  // namespace

struct Subscriber::Parts {
  /// Gives the least and the greatest version of the ranks that pull together.
  using Agree = std::function<std::pair<std::int64_t, std::int64_t>(std::int64_t, std::int64_t)>;

  detail::RankRuntime& runtime() const {
    return detail::WorldAccess::rank_context(world)->runtime();
  }
  ActorRef<VersionServer> server(Rank rank) const {
    return runtime().system().find<VersionServer>(rank, name);
  }

  /// Runs `attempt`, which gives this rank's least and greatest version. If it throws on one of the
  /// ranks that pull together, it does on all.
  template <class Attempt>
  static std::pair<std::int64_t, std::int64_t> together(const Agree& agree, Attempt attempt) {
    std::pair<std::int64_t, std::int64_t> own;
    try {
      own = attempt();
    } catch (const Error& error) {
      agree(dynamic_cast<const TimeoutError*>(&error) ? has_timed_out : has_failed, 0);
      throw;
    }
    const auto all = agree(own.first, own.second);
    if (all.first == has_timed_out) throw TimeoutError("another of the engine's ranks gave up");
    if (all.first == has_failed) throw Error("the pull failed on another of the engine's ranks");
    return all;
  }

  template <class T>
  T counted(const Future<T>& reply) {
    T value = reply.get();
    wire::Writer measure;
    measure.write(value);
    received_bytes += measure.size();
    return value;
  }

  // Each round raises the version, so only learners that publish faster than a round trip can make
  // it last until the deadline.
  HeldVersion hold(std::int64_t at_least, Duration timeout, const Agree& agree) {
    const TimePoint deadline = detail::later(runtime().now(), timeout);
    const auto ask = [&](Rank rank, std::int64_t version, bool prefers_least) {
      const Duration left = std::max(deadline - runtime().now(), least_wait);
      return server(rank).request(VersionServer::Hold{reader, version, prefers_least}, left);
    };
    HeldVersion held;
    try {
      std::int64_t version = 0;
      const auto catch_up = [&] {
        if (held.indices.empty()) {
          const VersionIndex first = counted(ask(learner, at_least, /*prefers_least=*/false));
          learners = first.learners;
          version = first.version;
          for (const Rank rank : learners) {
            held.indices.push_back(rank == learner ? first : VersionIndex{.version = -1});
          }
        }
        std::map<std::size_t, Future<VersionIndex>> replies;
        for (std::size_t place = 0; place < learners.size(); ++place) {
          if (held.indices[place].version >= version) continue;
          replies.emplace(place, ask(learners[place], version, /*prefers_least=*/true));
        }
        for (const auto& [place, reply] : replies) held.indices[place] = counted(reply);
        const auto [oldest, newest] =
            std::ranges::minmax_element(held.indices, {}, &VersionIndex::version);
        return std::pair(oldest->version, newest->version);
      };
      for (std::int64_t least = -1; least != version;) {
        std::tie(least, version) = together(agree, catch_up);
      }
    } catch (const TimeoutError& error) {
      throw TimeoutError(
          fmt::format("{:?} has published no version of {} or more on all its ranks in {:g} s: {}",
                      name, at_least, detail::to_seconds(timeout), error.what()));
    }
    for (std::size_t place = 0; place < learners.size(); ++place) {
      for (std::size_t piece = 0; piece < held.indices[place].pieces.size(); ++piece) {
        held.by_name[held.at({place, piece}).name].emplace_back(place, piece);
      }
    }
    return held;
  }

  std::vector<Arrival> read(const HeldVersion& held, const std::vector<StateTensor>& wanted) {
    std::vector<VersionServer::Read> reads(learners.size(), {reader, held.indices.front().version});
    std::vector<std::vector<std::size_t>> purposes(learners.size());
    for (std::size_t index = 0; index < wanted.size(); ++index) {
      const StateTensor& tensor = wanted[index];
      for (const PieceAddress& address : held.pieces_of(tensor.name)) {
        if (held.at(address).shape != tensor.shape) {
          throw UsageError(fmt::format("{:?} has the shape {} here, and {} on the learners",
                                       tensor.name, tensor.shape, held.at(address).shape));
        }
        reads[address.first].wanted.emplace_back(address.second, tensor.slice);
        purposes[address.first].push_back(index);
      }
    }
    std::vector<Future<std::vector<Buffer>>> replies;
    replies.reserve(learners.size());
    for (std::size_t place = 0; place < learners.size(); ++place) {
      replies.push_back(server(learners[place]).request(reads[place], runtime().stall_timeout()));
    }
    std::vector<Arrival> arrivals;
    for (std::size_t place = 0; place < learners.size(); ++place) {
      const std::vector<Buffer> parts = counted(replies[place]);
      for (std::size_t part = 0; part < parts.size(); ++part) {
        if (parts[part].bytes == 0) continue;
        const PublishedPiece& piece = held.at({place, reads[place].wanted[part].first});
        arrivals.push_back(
            {purposes[place][part], piece.slice, detail::as_tensor(parts[part], piece.type)});
      }
    }
    return arrivals;
  }

  /// `fill` reads and stores.
  std::int64_t pull(std::int64_t at_least, std::optional<Duration> timeout, const Agree& agree,
                    const std::function<void(const HeldVersion&)>& fill) {
    const at::NoGradGuard no_grad;
    try {
      const HeldVersion held = hold(at_least, timeout.value_or(runtime().stall_timeout()), agree);
      fill(held);
      return held.indices.front().version;
    } catch (const Error&) {
      for (const Rank rank : learners) server(rank).send(VersionServer::Release{reader});
      throw;
    }
  }

  World world;
  std::string name;
  Rank learner = 0;
  std::uint64_t reader = 0;
  std::vector<Rank> learners{learner};
  std::uint64_t received_bytes = 0;
};

Subscriber::Subscriber(const World& world, const std::string& name, Rank learner) {
  static std::atomic<std::uint64_t> readers = 0;
  if (learner < 0 || learner >= world.size()) {
    throw UsageError(fmt::format("there is no rank {} among {}", learner, world.size()));
  }
  parts_ = std::make_unique<Parts>(
      Parts{world, name, detail::WorldAccess::members(world)[learner], readers++});
}

Subscriber::~Subscriber() = default;
Subscriber::Subscriber(Subscriber&&) noexcept = default;

std::uint64_t Subscriber::received_bytes() const { return parts_->received_bytes; }

std::int64_t detail::SubscriberAccess::pull(Subscriber& subscriber,
                                            const std::vector<PullTarget>& targets,
                                            std::int64_t at_least,
                                            std::optional<Duration> timeout) {
  const auto alone = [](std::int64_t least, std::int64_t most) { return std::pair(least, most); };
  return subscriber.parts_->pull(at_least, timeout, alone, [&](const HeldVersion& held) {
    std::vector<StateTensor> wanted;
    wanted.reserve(targets.size());
    for (const PullTarget& target : targets) wanted.push_back(wanted_for(target, held));
    store(wanted, subscriber.parts_->read(held, wanted));
  });
}

std::int64_t Subscriber::pull(torch::nn::Module& module, std::int64_t at_least,
                              std::optional<Duration> timeout) {
  std::vector<detail::PullTarget> targets;
  std::set<const void*> seen;
  for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& each : tensors) {
      // A tied parameter is published under its first name.
      if (each->defined() && seen.insert(detail::identity_of(*each)).second)
        targets.push_back({each.key(), *each});
    }
  }
  return detail::SubscriberAccess::pull(*this, targets, at_least, timeout);
}

std::int64_t Subscriber::pull(Engine& engine, std::int64_t at_least,
                              std::optional<Duration> timeout) {
  const detail::EngineState state(engine);
  const auto agree = [&](std::int64_t least, std::int64_t most) {
    const at::Tensor bounds = at::tensor({-least, most}, at::kLong);
    state.world().all_reduce(bounds, Reduction::max);
    return std::pair(-bounds[0].item<std::int64_t>(), bounds[1].item<std::int64_t>());
  };
  return parts_->pull(at_least, timeout, agree, [&](const HeldVersion& held) {
    const std::vector<StateTensor> wanted = state.weights();
    std::vector<Arrival> arrivals;
    Parts::together(agree, [&] {
      arrivals = parts_->read(held, wanted);
      return std::pair<std::int64_t, std::int64_t>();
    });
    state.load([&] { store(wanted, arrivals); });
  });
}

}  // namespace stretto
