"""Inside an allocation, agents start through srun: here the stand-in in tests/cli/slurm."""

from test_launch import outcome, said
from test_run_hosts import UNEVEN, allocation
from test_run_jobs import sums


def test_each_host_gets_a_step_with_all_its_gpus(run, rank_program):
    env = allocation("a,b,c", "2,1(x2)", SLURM_GPUS_PER_TASK="1", DETAILS=UNEVEN)
    assert said(run("printenv", "STEP", env=env)) == ["a:2", "a:2", "b:1", "c:"]
    assert outcome(run(rank_program, "sum", env=env)) == sums(4)
