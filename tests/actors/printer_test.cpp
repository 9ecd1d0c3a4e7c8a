#include "stretto/actors/printer.hpp"

#include <gtest/gtest.h>

#include "tests/actors/simulated_job.hpp"

namespace stretto::detail {
namespace {

TEST(PrinterTest, KeepsLinesWholeAndLogsThemAsTheyCame) {
  RecordingConsole console;
  Printer printer(console, false);
  printer.handle({0, Channel::out, "one\ntw"});
  printer.handle({1, Channel::out, "\nother\n"});
  printer.handle({0, Channel::err, "oops\n"});
  printer.handle({0, Channel::out, "o\nlast"});
  printer.handle({0, Channel::out, ""});
  EXPECT_EQ(console.out, "[rank 0] one\n[rank 1] \n[rank 1] other\n[rank 0] two\n[rank 0] last\n");
  EXPECT_EQ(console.err, "[rank 0] oops\n");
  EXPECT_EQ(console.logs[0], "one\ntwoops\no\nlast");
}

TEST(PrinterTest, BreaksALineOnlyPastTheLimit) {
  RecordingConsole console;
  Printer printer(console, false);
  const std::string longest(Printer::max_line_bytes, 'x');
  printer.handle({0, Channel::out, longest});
  EXPECT_TRUE(console.out.empty());
  printer.handle({0, Channel::out, "\n" + longest + "y"});
  const std::string line = "[rank 0] " + longest + "\n";
  EXPECT_TRUE(console.out == line + line);
}

TEST(PrinterTest, PassesRankZeroThroughAndEndsItsLineForOthers) {
  RecordingConsole console;
  Printer printer(console, true);
  printer.handle({0, Channel::out, "\rstep 1"});
  EXPECT_EQ(console.out, "\rstep 1");
  printer.handle({1, Channel::out, "warning\n"});
  printer.handle({0, Channel::out, "\rstep 2"});
  printer.handle(Printer::Report{"it broke"});
  EXPECT_EQ(console.out, "\rstep 1\n[rank 1] warning\n\rstep 2\n");
  EXPECT_EQ(console.err, "stretto: it broke\n");
}

}  // namespace
}  // namespace stretto::detail
