#include "stretto/runtime/loop/descriptor.hpp"

#include <cerrno>
#include <system_error>

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

namespace stretto::detail::inline runtime {
namespace asio = boost::asio;

std::string last_system_error() { return std::generic_category().message(errno); }

Descriptor::Descriptor(int number, std::string_view what) : number_(number) {
  if (number < 0) throw Error(fmt::format("cannot {}: {}", what, last_system_error()));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {  // Whoever shares the descriptor has made it non-blocking.
      pollfd room{.fd = descriptor, .events = POLLOUT};
      ::poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

std::string read_up_to(int descriptor, std::size_t bytes) {
  std::string data(bytes, '\0');
  std::size_t filled = 0;
  while (filled < bytes) {
    const ssize_t got = ::read(descriptor, data.data() + filled, bytes - filled);
    if (got > 0) {
      filled += got;
    } else if (got < 0 && errno == EAGAIN) {
      pollfd more{.fd = descriptor, .events = POLLIN};
      ::poll(&more, 1, -1);
    } else if (got == 0 || errno != EINTR) {
      break;
    }
  }
  data.resize(filled);
  return data;
}

struct Watched::State {
  asio::posix::basic_stream_descriptor<asio::io_context::executor_type> descriptor;
};

Watched::Watched(AsioLoop& loop, Descriptor descriptor)
    : state_(std::make_unique<State>(State{{loop.context().get_executor(), descriptor.number()}})) {
  descriptor.release();
  state_->descriptor.non_blocking(true);
}

Watched::~Watched() = default;

int Watched::number() const { return state_->descriptor.native_handle(); }

Future<> Watched::readable() {
  const Promise<> ready;
  state_->descriptor.async_wait(asio::posix::descriptor_base::wait_read,
                                [ready](const boost::system::error_code&) { ready.fulfil(); });
  return ready.future();
}

void Watched::wake() { state_->descriptor.cancel(); }

}  // namespace stretto::detail::inline runtime
