#include "stretto/actors/guest/rendezvous.hpp"

#include <thread>

#include <fmt/ranges.h>
#include <unistd.h>

#include "stretto/actors/heartbeat.hpp"
#include "stretto/actors/process/resources.hpp"
#include "stretto/runtime/hash.hpp"
#include "stretto/transports/tcp/find_hub.hpp"
#include "stretto/transports/tcp/interfaces.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;

// Below torchrun's 29400 and 29500, and below those that Linux hands out by itself.
constexpr int first_port = 20'000;
constexpr int port_range = 9000;
constexpr int ports_tried = 3;
constexpr Duration longest_pause = 500ms;
constexpr Duration quiet_wait = 30s;

bool meets_by_notice(const Guest& guest) { return guest.is_on_one_host() || guest.master.empty(); }

bool stays_on_loopback(const Guest& guest) {
  return guest.is_on_one_host() || guest.master == "localhost" || guest.master == loopback_address;
}

std::filesystem::path notice_path(const Guest& guest) {
  return std::filesystem::path(guest.notice_folder) /
         fmt::format(".stretto-job-{:016x}", hash_of(geteuid(), guest.job_name));
}

// All but the addresses.
Invitation by_convention(const Guest& guest) {
  Invitation invitation{.secret = derive_secret(guest.job_name + "\n" + guest.secret)};
  const auto first = static_cast<int>(first_port + (hash_of(guest.job_name) % port_range));
  for (int port = first; port < first + ports_tried; ++port) invitation.ports.push_back(port);
  if (guest.port != 0) invitation.ports = {guest.port};
  return invitation;
}

Descriptor listen_on_one_of(const std::string& address, const std::vector<std::uint16_t>& ports) {
  for (std::size_t tried = 1;; ++tried) {
    try {
      return listen_on({address, ports[tried - 1]});
    } catch (const Error& error) {
      if (tried < ports.size()) continue;
      throw Error(fmt::format("rank 0 {}; name a free one in {}", error.what(), port_variable));
    }
  }
}

Star find_chair(const Guest& guest, Star star) {
  Invitation invitation =
      meets_by_notice(guest) ? read_notice(notice_path(guest)) : by_convention(guest);
  if (!meets_by_notice(guest)) invitation.addresses = addresses_of(guest.master);
  star.secret = invitation.secret;
  for (const std::uint16_t port : invitation.ports) {
    try {
      star.hub.port = port;
      star.hub.address = find_hub(star, invitation.addresses);
      return star;
    } catch (const Error&) {
      continue;
    }
  }
  throw Error(fmt::format("nothing with this job's secret answers at {} on port {}",
                          fmt::join(invitation.addresses, ", "),
                          fmt::join(invitation.ports, ", ")));
}

std::string remedy(const Guest& guest) {
  if (guest.is_on_one_host()) return "check that rank 0 joins, and sees the same folder";
  const std::string port =
      fmt::format("open a port in the firewall and name it in {}", port_variable);
  if (meets_by_notice(guest)) {
    return "if the hosts do not share that folder, set MASTER_ADDR to rank 0's host; else " + port;
  }
  return fmt::format("check that MASTER_ADDR is rank 0's host and that all have the same {}, or {}",
                     secret_variable, port);
}

}  // namespace

Rendezvous::Rendezvous(Guest guest) : guest_(std::move(guest)) {
  const Roster roster = roster_of_guests(guest_.size);
  ticket_ = {.star = {.nodes = roster.nodes(), .link_timeout = 2 * guest_.heartbeat_timeout},
             .node = roster.node_of_rank(guest_.rank),
             .beat_interval = beat_interval(guest_.heartbeat_timeout)};
  guest_.rank == 0 ? preside() : search();
}

void Rendezvous::preside() {
  constexpr int files_for_the_program = 512;
  allow_open_files((2 * guest_.size) + files_for_the_program);
  Invitation invitation = meets_by_notice(guest_)
                              ? Invitation{.ports = {guest_.port}, .secret = make_secret()}
                              : by_convention(guest_);
  const bool is_closed = stays_on_loopback(guest_);
  Descriptor listener =
      listen_on_one_of(is_closed ? loopback_address : any_address(), invitation.ports);
  ticket_.star.hub = {loopback_address, port_of(listener.number())};
  ticket_.star.secret = invitation.secret;
  chair_.emplace(guest_, ticket_.star, std::move(listener));
  if (!meets_by_notice(guest_)) return;

  invitation.ports = {ticket_.star.hub.port};
  for (const Interface& own : list_interfaces()) invitation.addresses.push_back(own.address);
  if (is_closed) invitation.addresses = {loopback_address};
  notice_.emplace(notice_path(guest_), invitation);
}

void Rendezvous::search() {
  const auto start = std::chrono::steady_clock::now();
  bool has_spoken = false;
  for (Duration pause = 5ms;; pause = std::min(pause * 3 / 2, longest_pause)) {
    try {
      ticket_.star = find_chair(guest_, ticket_.star);
      return;
    } catch (const Error& error) {
      const Duration waited = std::chrono::steady_clock::now() - start;
      const std::string text =
          fmt::format("rank {} ({}) has waited {:.0f} s for rank 0: {}; {}", guest_.rank,
                      host_name(), to_seconds(waited), error.what(), remedy(guest_));
      if (waited >= guest_.stall_timeout) throw TimeoutError(text);
      if (waited >= quiet_wait && !std::exchange(has_spoken, true)) {
        write_all(STDERR_FILENO, fmt::format("stretto: {}\n", text));
      }
    }
    std::this_thread::sleep_for(pause);
  }
}

control::Welcome Rendezvous::conclude(control::Welcome welcome) {
  notice_.reset();
  Placement& place = welcome.placement;
  place.local_rank = guest_.local_rank.value_or(place.local_rank);
  place.local_size = guest_.local_size.value_or(std::max(place.local_size, place.local_rank + 1));
  if (welcome.single_host) return welcome;
  // Rank 0's own host may have reached it through loopback, so all go by the route of the others.
  const std::string own = address_towards(welcome.hub_address);
  for (const Interface& interface : list_interfaces()) {
    if (interface.address == own) welcome.interface = interface.name;
  }
  return welcome;
}

}  // namespace stretto::detail
