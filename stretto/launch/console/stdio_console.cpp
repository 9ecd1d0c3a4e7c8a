#include "stretto/launch/console/stdio_console.hpp"

#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <ranges>
#include <thread>

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline launch {

// Shared with the thread, which may be stuck in a write for longer than the console lives. The
// queue is bounded by its callers: each channel of each rank has one piece in flight.
struct StdioConsole::Writer {
  /// Stands for the events file, which is opened for each write.
  static constexpr int to_events = -1;
  static constexpr int to_status = -2;

  struct Piece {
    int descriptor;
    std::string bytes;
    Promise<> written;
  };

  Future<> add(int descriptor, std::string bytes) {
    const std::scoped_lock lock(mutex);
    changed.notify_one();
    return queue.emplace_back(Piece{descriptor, std::move(bytes)}).written.future();
  }

  void run() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return closed || !queue.empty(); });
      if (closed) return;
      const Piece& piece = queue.front();
      lock.unlock();
      write(piece);
      lock.lock();
      if (!closed) piece.written.fulfil();
      queue.pop_front();
    }
  }

  // Output that cannot be kept is no reason to end a job, but a closed pipe asks it to stop.
  void write(const Piece& piece) {
    const bool written = piece.descriptor == to_events   ? append_to(events_file, piece.bytes)
                         : piece.descriptor == to_status ? replace_status(piece.bytes)
                                                         : write_all(piece.descriptor, piece.bytes);
    if (written) return;
    // The kernel sent SIGPIPE to this thread only, where it is blocked, so pass it on to the
    // process.
    if (errno == EPIPE && !std::exchange(lost_reader, true)) kill(getpid(), SIGPIPE);
    if (errno == EPIPE || std::exchange(warned, true)) return;
    write_all(STDERR_FILENO,
              fmt::format("stretto: some output is lost: {}\n", last_system_error()));
  }

  bool replace_status(const std::string& text) const {
    const std::string draft = status_file.native() + ".new";
    unlink(draft.c_str());
    return append_to(draft, text) && rename(draft.c_str(), status_file.c_str()) == 0;
  }

  std::vector<Descriptor> logs;
  std::filesystem::path status_file;
  std::filesystem::path events_file;
  bool warned = false;
  bool lost_reader = false;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Piece> queue;
  bool closed = false;
};

StdioConsole::StdioConsole(const std::filesystem::path& log_folder, int ranks,
                           const std::filesystem::path& events_file,
                           const std::filesystem::path& status_file)
    : writer_(std::make_shared<Writer>()) {
  if (!events_file.empty()) check_events_file(events_file);
  writer_->events_file = events_file;
  writer_->status_file = status_file;
  std::error_code error;
  if (!log_folder.empty()) std::filesystem::create_directories(log_folder, error);
  for (Rank rank = 0; rank < ranks && !log_folder.empty(); ++rank) {
    const std::filesystem::path path = log_folder / fmt::format("rank-{}.log", rank);
    const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0) {
      const std::string why = error ? error.message() : last_system_error();
      throw UsageError(fmt::format("cannot write {:?}: {}", path.string(), why));
    }
    writer_->logs.emplace_back(file);
  }
  std::thread([writer = writer_] { writer->run(); }).detach();
}

StdioConsole::~StdioConsole() {
  const std::scoped_lock lock(writer_->mutex);
  writer_->closed = true;
  // Settle the promises now: by the time the thread gets to them, their waiters may be gone.
  for (const Writer::Piece& piece : writer_->queue) piece.written.fulfil();
  writer_->changed.notify_one();
}

Future<> StdioConsole::print(Channel channel, std::string text) {
  return writer_->add(channel == Channel::out ? STDOUT_FILENO : STDERR_FILENO, std::move(text));
}

void StdioConsole::log(Rank rank, std::string bytes) {
  if (!writer_->logs.empty()) writer_->add(writer_->logs.at(rank).number(), std::move(bytes));
}

// It takes the place of one that still waits, so that a stalled disk piles nothing up.
void StdioConsole::show_status(const std::string& text) {
  if (writer_->status_file.empty()) return;
  {
    const std::scoped_lock lock(writer_->mutex);
    for (Writer::Piece& piece : writer_->queue | std::views::drop(1)) {
      if (piece.descriptor == Writer::to_status) return void(piece.bytes = text);
    }
  }
  writer_->add(Writer::to_status, text);
}

void StdioConsole::record(const JobEvent& event) {
  if (!writer_->events_file.empty()) writer_->add(Writer::to_events, event.line);
}

}  // namespace stretto::detail::inline launch
