"""Ranks that `mp.spawn` starts, and a process group ties together."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ONE_MODEL = ["0/2 local 0 weight 3.0", "1/2 local 1 weight 3.0"]


@pytest.fixture
def spawn(tmp_path):
    def spawn(function, method="fork", under=(), **variables):
        script = Path(__file__).with_name("spawned.py")
        words = [*under, sys.executable, script, function, method, f"file://{tmp_path}/store"]
        variables = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=300)

    return spawn


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_they_train_one_model(spawn, method):
    result = spawn("trains", method)
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, ONE_MODEL), result.stderr


@pytest.mark.parametrize("tasks", ["1", "2", "3"])
def test_the_launcher_of_their_parent_does_not_count(spawn, tasks):
    result = spawn("trains", SLURM_JOB_ID="7", SLURM_PROCID="0", SLURM_STEP_NUM_TASKS=tasks)
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, ONE_MODEL), result.stderr


def test_nor_does_its_ticket(spawn, stretto):
    result = spawn("trains", under=[stretto, "run", "-n1", "--"])
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.replace("[rank 0] ", "").splitlines()) == ONE_MODEL


def test_an_exception_leads_the_report(spawn):
    result = spawn("raises")
    assert result.returncode == 1
    assert f"stretto: rank 1 ({os.uname().nodename}) failed: ValueError: no such" in result.stderr


def test_a_rank_that_joined_before_the_group_was_made_does_not_train_alone(spawn):
    result = spawn("joins_too_soon")
    assert result.returncode == 1
    assert "call init_process_group before" in result.stderr
