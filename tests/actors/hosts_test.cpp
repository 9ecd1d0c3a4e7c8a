#include <random>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include "stretto/launch/hosts/host_command.hpp"
#include "stretto/launch/hosts/hostfile.hpp"
#include "stretto/launch/hosts/selection.hpp"
#include "stretto/launch/hosts/slurm.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Cases = std::vector<std::pair<std::string, std::string>>;

std::string show(const std::vector<Host>& hosts) {
  std::vector<std::string> words;
  for (const Host& host : hosts) {
    std::string& word = words.emplace_back(fmt::format("{}*{}", host.name, host.ranks));
    if (!host.user.empty()) word += "/" + host.user;
    if (host.port != 0) word += fmt::format("/{}", host.port);
    if (!host.slots.empty()) word += fmt::format("({})", fmt::join(host.slots, ","));
  }
  return fmt::to_string(fmt::join(words, " "));
}

std::string refusal(const std::function<void(const std::string&)>& call, const std::string& text) {
  try {
    call(text);
  } catch (const UsageError& error) {
    return error.what();
  }
  return "accepted";
}

void read_hostfile(const std::string& text) { parse_hostfile(text, "f"); }

TEST(Hostfile, ReadsEveryDialect) {
  for (const auto& [text, hosts] : Cases{
           {"a slots=4\nb slots=2\n", "a*4 b*2"},
           {"a slots=2 max_slots=8\nb max-slots=3\nc max_slots=0", "a*2 b*3 c*1"},
           {"ada@a port=2222 slots=2\nb username=bo\nx@y.org@c", "a*2/ada/2222 b*1/bo c*1/x@y.org"},
           {"A SLOTS=2 Max_Slots=4\nb PORT=22 User=Bo", "A*2 b*1/Bo/22"},
           {"a:4\nb\na:1", "a*5 b*1"},
           {"a\na\nb\na\n", "a*3 b*1"},
           {"gpu[08-10,7]:2", "gpu08*2 gpu09*2 gpu10*2 gpu7*2"},
           {"r[1-2]n[9-10].x, login", "r1n9.x*1 r1n10.x*1 r2n9.x*1 r2n10.x*1 login*1"},
           {"10.0.0.[1-2] slots=3", "10.0.0.1*3 10.0.0.2*3"},
           {"::1\nfd00::2 slots=2\nu@[fd00::3]:4\n[fe80::4%eth0]",
            "::1*1 fd00::2*2 fd00::3*4/u fe80::4%eth0*1"},
           {"\xef\xbb\xbf# all\r\n\r\n \ta\tslots = 2 # fast\r\nb#old\rc slots= 3  ",
            "a*2 b*1 c*3"}}) {
    EXPECT_EQ(show(parse_hostfile(text, "f")), hosts) << text;
  }
}

TEST(Hostfile, NamesTheLineAndTheMistake) {
  for (const auto& [text, cause] :
       Cases{{"a\r\n\r\nb slot=4", R"(f:3: "b slot=4": unknown key "slot"; did you mean "slots"?)"},
             {"# nothing\n", "f names no host"},
             {"a 4", "not KEY=VALUE"},
             {"a slots=", "from 1 to 256"},
             {"a slots=0", "from 1 to 256"},
             {"a slots=4x", "from 1 to 256"},
             {"a:99999999999999999999", "from 1 to 256"},
             {"a:2 slots=2", "slots is given twice"},
             {"a slots=2\na slots=2", "f:2: \"a slots=2\": the slots of a have been given already"},
             {"a slots=4 max_slots=2", "greater than max_slots"},
             {"a port=65536", "from 1 to 65535"},
             {"x@a\ny@a", "another user or port"},
             {"slots=4", "holds only letters"},
             {"a;b", "holds only letters"},
             {"-v", "cannot start with"},
             {"-v@a", "cannot be a user's name"},
             {"a,,b", "name is missing"},
             {"a:2:2", "IPv6"},
             {"a[3-1]", "the end of a range"},
             {"a[]", "the start of a range"},
             {"a[1-2", "not closed"},
             {"a\x1b", R"("a\x1b")"},
             {std::string("a\0", 2), "f:1: byte 0x00 is not UTF-8"},
             {"a\nb # caf\xe9", "f:2: byte 0xe9 is not UTF-8"},
             {"a SLOT=2", R"(unknown key "SLOT"; did you mean "slots"?)"},
             {"a slots=2 SLOTS=2", "slots is given twice"},
             {std::string(254, 'a'), "over 253 bytes"},
             {"\xff\xfe", "UTF-16"}}) {
    EXPECT_THAT(refusal(read_hostfile, text), HasSubstr(cause));
  }
}

TEST(Hostfile, KeepsToItsLimits) {
  EXPECT_EQ(count_ranks(parse_hostfile("n[1-64]-[1-64]:16", "f")), max_ranks);
  for (const auto& [text, cause] : Cases{{"n[0-999999999]", "4096 hosts"},
                                         {"n[1-4096][1-4096][1-4096]", "4096 hosts"},
                                         {"n[1-4096]\nm", "4096 hosts"},
                                         {"n[1-4096]:17", "65536 slots"},
                                         {"a:256\na", "256 slots on a"},
                                         {std::string(max_hostfile_bytes + 1, '\n'), "4 MiB"}}) {
    EXPECT_THAT(refusal(read_hostfile, text), HasSubstr(cause));
  }
}

TEST(Hostfile, AnyTextGivesHostsOrOneLine) {
  const std::vector<std::string> pieces{"a", "1", "09", "[",  "]",      "-",     ",", ":", "::",
                                        "@", " ", "\n", "\r", "slots=", "port=", "#", "%", "="};
  std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());
  for (int round = 0; round < 20'000; ++round) {
    std::string text;
    for (auto left = random() % 9; left > 0; --left) text += pieces[random() % pieces.size()];
    try {
      for (const Host& host : parse_hostfile(text, "f")) {
        ASSERT_THAT(host.name, testing::MatchesRegex("[a-z0-9:][-a-z0-9:%]*")) << text;
        ASSERT_GE(host.ranks, 1) << text;
      }
    } catch (const UsageError& error) {
      ASSERT_THAT(error.what(), testing::Not(HasSubstr("\n"))) << text;
    }
  }
}

TEST(Selection, FollowsDeepSpeedsGrammar) {
  const std::vector<Host> hosts = parse_host_list("a:2,b:4,[::1]:2", "--hosts");
  EXPECT_EQ(show(select_slots(hosts, "b:2,0@a", "")), "a*2 b*2(0,2)");
  EXPECT_EQ(show(select_slots(hosts, "", "a:0,1@b:0@[::1]:1")), "b*3(1,2,3) ::1*1(0)");
  EXPECT_EQ(show(fill_hosts(select_slots(hosts, "b@::1", "b:1"), 2)), "b*2(0,2)");
  const auto exclude = [&](const std::string& text) { select_slots(hosts, "", text); };
  for (const auto& [text, cause] :
       Cases{{"c", "c is not among the hosts"},
             {"a:2", "slot \"2\" of a is not a whole number from 0 to 1"},
             {"a:", "slot \"\""},
             {"a@", "name is missing"},
             {"a@b@::1", "leaves no slot"}}) {
    EXPECT_THAT(refusal(exclude, text), HasSubstr(cause));
  }
}

TEST(Slurm, CountsEachHostsGpus) {
  const std::string job = R"(JobId=7 JobName=GRES=gpu:9(IDX:0-8)
   NumNodes=5 NumCPUs=4 NumTasks=4 CPUs/Task=1 ReqB:S:C:T=0:0:*:*
   JOB_GRES=gpu:9
     Nodes=a,n[1-2] CPU_IDs=0-1 Mem=0 GRES=gpu:2(IDX:0-1)
     Nodes=b CPU_IDs=0-1 Mem=0 GRES=gpu:a100:2(IDX:0,2),nic:1(IDX:0),gpu:v100:1(IDX:3)
     Nodes=c CPU_IDs=0-1 Mem=0 GRES=
)";
  const std::map<std::string, int> gpus{{"a", 2}, {"n1", 2}, {"n2", 2}, {"b", 3}, {"c", 0}};
  EXPECT_EQ(parse_gpus_by_host(job), gpus);
}

TEST(HostCommand, SplitsWordsAndExpandsNothing) {
  EXPECT_THAT(split_words(R"( ssh  -o 'a b'"\"c\d" e\ f '' $HOME )", "--rsh"),
              ElementsAre("ssh", "-o", R"(a b"c\d)", "e f", "", "$HOME"));
  EXPECT_THROW(split_words(" ", "--rsh"), UsageError);
}

TEST(HostCommand, CallsTheRemoteShellWithHostAndCommand) {
  const LaunchOptions launch_options{.remote_shell = {"rsh", "-v"}, .prefix = {"in"}};
  Host host{.name = "a", .access = Access::remote_shell};
  EXPECT_THAT(command_on(host, launch_options, {"x y"}),
              ElementsAre("rsh", "-v", "a", "'in' 'x y'"));
  host.access = Access::direct;
  EXPECT_THAT(command_on(host, launch_options, {"x y"}), ElementsAre("in", "x y"));
}

}  // namespace
}  // namespace stretto::detail
