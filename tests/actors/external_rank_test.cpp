#include "stretto/launch/rendezvous/external_rank.hpp"

#include <gmock/gmock.h>

#include "stretto/actors/coordinator/join_check.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Variables = std::map<std::string, std::string>;

std::optional<ExternalRank> external_rank_in(Variables variables,
                                             const Variables& underneath = {}) {
  variables.insert(underneath.begin(), underneath.end());
  return find_external_rank([&](const char* name) {
    return variables.contains(name) ? variables.at(name).c_str() : nullptr;
  });
}

Variables batch_script() {
  return {{"SLURM_JOB_ID", "7"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}};
}

Variables slurm_step() {
  return {{"SLURM_JOB_ID", "7"},  {"SLURM_STEP_ID", "0"},        {"SLURM_PROCID", "6"},
          {"SLURM_LOCALID", "2"}, {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_STEP_NUM_NODES", "2"}};
}

Variables torchrun() {
  return {{"RANK", "3"}, {"WORLD_SIZE", "4"}, {"LOCAL_RANK", "1"}, {"MASTER_PORT", "29500"}};
}

TEST(ExternalRankTest, AShellOrABatchScriptIsNoRank) {
  EXPECT_FALSE(external_rank_in({}));
  EXPECT_FALSE(external_rank_in({{"RANK", "0"}}));
  EXPECT_FALSE(external_rank_in(batch_script()));
  EXPECT_FALSE(external_rank_in({{"SLURM_PTY_PORT", "4000"}}, slurm_step()));
  EXPECT_FALSE(external_rank_in({{"SLURM_STEP_ID", "4294967290"}}, slurm_step()));
}

TEST(ExternalRankTest, TheInnermostLauncherCounts) {
  const auto place = [](const Variables& inner) {
    const ExternalRank external_rank = external_rank_in(inner, slurm_step()).value();
    return std::tuple(external_rank.launcher, external_rank.rank, external_rank.size,
                      external_rank.local_rank);
  };
  EXPECT_EQ(place({}), std::tuple("srun", 6, 8, 2));
  EXPECT_EQ(place({{"PMI_RANK", "6"}, {"PMI_SIZE", "8"}}), std::tuple("srun", 6, 8, 2));
  EXPECT_EQ(place(torchrun()), std::tuple("torchrun", 3, 4, 1));
  EXPECT_EQ(place({{"OMPI_COMM_WORLD_RANK", "1"},
                   {"OMPI_COMM_WORLD_SIZE", "2"},
                   {"OMPI_COMM_WORLD_LOCAL_RANK", "0"},
                   {"PMIX_NAMESPACE", "123"}}),
            std::tuple("mpirun", 1, 2, 0));
  EXPECT_EQ(place({{"PMI_RANK", "1"},
                   {"PMI_SIZE", "2"},
                   {"MPI_LOCALRANKID", "1"},
                   {"MPI_LOCALNRANKS", "2"}}),
            std::tuple("mpirun", 1, 2, 1));
}

TEST(ExternalRankTest, ARankThatIsShownOneGpuTakesItWhateverItsLocalRank) {
  const Variables two{{"CUDA_VISIBLE_DEVICES", "4,5"}, {"SLURMD_TRES_BIND", "gpu:per_task:2"}};
  EXPECT_TRUE(external_rank_in(two, slurm_step())->has_own_gpu);
  EXPECT_TRUE(external_rank_in({{"CUDA_VISIBLE_DEVICES", "0"}}, slurm_step())->has_own_gpu);
  const Variables unbound{{"CUDA_VISIBLE_DEVICES", "0,1,2,3"}, {"SLURM_GPUS_PER_TASK", "1"}};
  EXPECT_FALSE(external_rank_in(unbound, slurm_step())->has_own_gpu);
  // Its ranks would all take the same one.
  EXPECT_FALSE(external_rank_in({{"CUDA_VISIBLE_DEVICES", "0"}}, torchrun())->has_own_gpu);
}

TEST(ExternalRankTest, StepsOfOneAllocationAreDifferentJobs) {
  const std::string name = external_rank_in(slurm_step())->job_name;
  EXPECT_EQ(external_rank_in({{"SLURM_PROCID", "0"}}, slurm_step())->job_name, name);
  EXPECT_NE(external_rank_in({{"SLURM_STEP_ID", "1"}}, slurm_step())->job_name, name);
}

TEST(ExternalRankTest, OnlyALongSecretOrOpenMpisKeyDoesWithoutAFile) {
  EXPECT_FALSE(external_rank_in(torchrun())->has_secret());
  EXPECT_FALSE(external_rank_in(slurm_step())->has_secret());
  EXPECT_FALSE(external_rank_in({{"STRETTO_SECRET", "password"}}, torchrun())->has_secret());
  EXPECT_TRUE(
      external_rank_in({{"STRETTO_SECRET", "u3N0cW9yZGxlc3MgYW5k"}}, torchrun())->has_secret());

  Variables mpirun{{"OMPI_COMM_WORLD_RANK", "1"},
                   {"OMPI_COMM_WORLD_SIZE", "2"},
                   {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"},
                   {"OMPI_MCA_orte_precondition_transports", "0123456789abcdef-0123456789abcdef"}};
  EXPECT_TRUE(external_rank_in(mpirun)->has_secret());
  EXPECT_TRUE(external_rank_in(torchrun(), mpirun)->has_secret());
  mpirun["OMPI_COMM_WORLD_LOCAL_SIZE"] = "2";  // Each host has an mpirun of its own.
  EXPECT_FALSE(external_rank_in(torchrun(), mpirun)->has_secret());
}

TEST(ExternalRankTest, VariablesThatMakeNoSenseAreNamed) {
  const auto refuses = [](const Variables& variables, const std::string& words) {
    EXPECT_THAT([&] { external_rank_in(variables, torchrun()); },
                ThrowsMessage<UsageError>(HasSubstr(words)));
  };
  refuses({{"RANK", "4"}}, "RANK=\"4\" is not a number from 0 to 3");
  refuses({{"WORLD_SIZE", "four"}}, "WORLD_SIZE=\"four\"");
  refuses({{"WORLD_SIZE", "99999999999"}}, "from 1 to 65536");
  refuses({{"LOCAL_WORLD_SIZE", "1"}}, "LOCAL_RANK=\"1\"");
  refuses({{"STRETTO_STALL_TIMEOUT", "nan"}}, "STRETTO_STALL_TIMEOUT");
  refuses({{"MASTER_PORT", ""}}, "give every rank the same MASTER_ADDR and MASTER_PORT");
}

TEST(JoinCheckTest, RanksMayBeDealtToHostsInTurn) {
  JoinCheck roll;
  for (Rank rank = 0; rank < 5; ++rank) {
    roll.add(rank, {.machine = rank % 2 == 0 ? 9U : 4U,
                    .hub_address = rank % 2 == 0 ? "127.0.1.1" : "10.0.0.1"});
  }
  std::vector<std::tuple<int, int, int>> places;
  for (const RankPosition& place : roll.positions()) {
    places.emplace_back(place.host, place.local_rank, place.local_size);
  }
  EXPECT_EQ(places, (decltype(places){{0, 0, 3}, {1, 0, 2}, {0, 1, 3}, {1, 1, 2}, {0, 2, 3}}));
  EXPECT_EQ(roll.outside_address(), "10.0.0.1");
}

TEST(JoinCheckTest, OnlyWhatTwoRanksBothHaveMustAgree) {
  JoinCheck roll;
  roll.add(0, {.versions = {{"UCX", "1"}, {"LibTorch", "2"}}, .host = "a"});
  roll.add(1, {.versions = {{"UCX", "1"}}, .host = "b"});
  EXPECT_EQ(roll.incompatibility(), std::nullopt);
  roll.add(2, {.host = "c", .uses_gpu = true});
  EXPECT_THAT(roll.incompatibility().value(), HasSubstr("(a GPU on c; the CPU on a, b)"));
}

}  // namespace
}  // namespace stretto::detail
