"""Inside an allocation, agents start through srun. This srun is a stand-in that reaches our hosts."""

import os

from test_launch import outcome, said
from test_run_hosts import allocation
from test_run_jobs import sums

SRUN = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do
  case $1 in --nodelist=*) host=${1#*=} ;; esac
  shift
done
exec ssh "$host" env -u SSH_CONNECTION "STEP=$host$SLURM_GPUS_PER_TASK" "$@"
"""


def test_each_host_gets_a_step_with_all_its_gpus(run, rank_program, tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    env = allocation("a,b,c", "2,1(x2)", SLURM_GPUS_PER_TASK="1", PATH=path)
    assert said(run("printenv", "STEP", env=env)) == ["a", "a", "b", "c"]
    assert outcome(run(rank_program, "sum", env=env)) == sums(4)
