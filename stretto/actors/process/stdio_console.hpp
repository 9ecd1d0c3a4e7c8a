// This process's standard output and error, and a log file per rank. A thread of its own writes
// them, so that a reader or a disk that stalls never holds up the coordinator.
#pragma once

#include <filesystem>
#include <memory>

#include "stretto/actors/printer.hpp"

namespace stretto::detail {

class StdioConsole final : public Console {
 public:
  /// Keeps no logs if `log_folder` is empty. Throws UsageError if it cannot open them.
  StdioConsole(const std::filesystem::path& log_folder, int ranks);
  /// Does not wait for what is still unwritten.
  ~StdioConsole() override;

  Future<> print(control::Channel channel, std::string text) override;
  void log(Rank rank, std::string bytes) override;

 private:
  struct Writer;
  std::shared_ptr<Writer> writer_;
};

}  // namespace stretto::detail
