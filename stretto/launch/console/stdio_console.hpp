// This process's standard output and error, a log file per rank, and the file of events. A thread
// of its own writes them, so that a reader or a disk that stalls never holds up the coordinator.
#pragma once

#include <filesystem>
#include <memory>

#include "stretto/launch/console/console.hpp"

namespace stretto::detail::inline launch {

class StdioConsole final : public Console {
 public:
  /// Keeps no logs or events where the path is empty. Throws UsageError if it cannot write them.
  StdioConsole(const std::filesystem::path& log_folder, int ranks,
               const std::filesystem::path& events_file,
               const std::filesystem::path& status_file = {});
  /// Does not wait for output that is still unwritten.
  ~StdioConsole() override;

  Future<> print(Channel channel, std::string text) override;
  void log(Rank rank, std::string bytes) override;
  void record(const JobEvent& event) override;
  void show_status(const std::string& text) override;

 private:
  struct Writer;
  std::shared_ptr<Writer> writer_;
};

}  // namespace stretto::detail::inline launch
