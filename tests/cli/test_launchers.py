"""A program that joins a job, started with the variables of srun. Nothing else cleans up here.

The real torchrun and mpirun listen on every address, so their tests are in tests/cluster.
"""

import os
import signal
import sys
import uuid
from pathlib import Path

import pytest
from test_run_jobs import Job, eventually, tcp_sockets

HOST = os.uname().nodename


def step(ranks):
    """What srun gives each task of a new step on one host."""
    job = {"JOB_ID": uuid.uuid4().int % 10**9, "STEP_ID": 0, "STEP_NUM_NODES": 1}
    tasks = [job | {"STEP_NUM_TASKS": ranks, "PROCID": n, "LOCALID": n} for n in range(ranks)]
    return [[f"SLURM_{name}={value}" for name, value in task.items()] for task in tasks]


@pytest.fixture
def start(tmp_path):
    """Starts a command under `env`. Notices go to tmp_path."""
    jobs = []

    def start(*words):
        jobs.append(Job(["env", f"STRETTO_RENDEZVOUS={tmp_path}", *map(str, words)]))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def test_ranks_may_start_in_any_order_and_leave_no_file(start, rank_program, tmp_path):
    tasks = [start(*task, rank_program, "sum") for task in reversed(step(3))]
    assert [task.finish() for task in tasks] == [(0, ["sum 6"], "")] * 3
    assert list(tmp_path.iterdir()) == []


def test_two_steps_run_at_once_on_loopback_alone(start, rank_program):
    first = [start(*task, rank_program, "idle") for task in step(2)]
    ranks = [task.ready(1)[0] for task in first]
    second = [start(*task, rank_program, "sum") for task in step(2)]
    assert [task.finish() for task in second] == [(0, ["sum 3"], "")] * 2
    ((address, _, _),) = [row for rank in ranks for row in tcp_sockets(rank) if row[2] == "0A"]
    assert address.startswith("0100007F:")


def test_the_queues_of_ranks_are_closed_to_other_users(start, rank_program):
    tasks = [start(*task, rank_program, "idle") for task in step(2)]
    ranks = {str(task.ready(1)[0]) for task in tasks}
    segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    assert {row[2][-3:] for row in segments if row[4] in ranks} == {"600"}


def test_the_notice_is_private_and_a_stale_one_misleads_nobody(start, rank_program, tmp_path):
    zero, one = step(2)
    killed = start(*zero, rank_program, "sum")
    eventually(lambda: [path for path in tmp_path.iterdir() if not path.suffix])
    killed.kill()
    (notice,) = tmp_path.iterdir()
    assert notice.stat().st_mode & 0o777 == 0o600
    tasks = [start(*task, rank_program, "sum") for task in (one, zero)]
    assert [task.finish() for task in tasks] == [(0, ["sum 3"], "")] * 2


def test_one_failure_gives_one_report_and_ends_every_rank(start, rank_program):
    tasks = [start(*task, rank_program, "wait", "throw") for task in step(3)]
    cause = f"rank 1 ({HOST}) failed: the disk is on fire"
    assert [task.finish() for task in tasks] == [
        (1, [f"told: {cause}"], f"stretto: {cause}\n"),
        (1, [], ""),
        (1, [f"told: {cause}"], ""),
    ]


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        (1, signal.SIGKILL, f"rank 1 ({HOST}) dropped out without leaving the job"),
        (1, signal.SIGSTOP, f"rank 1 ({HOST}) has been silent for 2 s"),
        (0, signal.SIGKILL, "rank 0, which coordinates the job, was lost"),
        (0, signal.SIGSTOP, "rank 0, which coordinates the job, has been silent for 2 s"),
    ],
)
def test_a_dead_or_frozen_rank_is_named(start, rank_program, victim, number, cause):
    tasks = [start(*task, "STRETTO_HEARTBEAT_TIMEOUT=2", rank_program, "idle") for task in step(2)]
    os.kill([task.ready(1)[0] for task in tasks][victim], number)
    status, _, report = tasks[1 - victim].finish()
    assert (status, report.count("\n")) == (1, 1)
    assert report.startswith(f"stretto: {cause}")


def test_a_rank_that_is_busy_when_the_job_fails_ends_itself(start, rank_program):
    tasks = [start(*task, rank_program, "sleep", "throw") for task in step(2)]
    assert [task.finish()[0] for task in tasks] == [1, 1]


@pytest.mark.parametrize(
    ("rank", "words"),
    [(0, "rank 1 (host unknown) has kept the others waiting 0.2 s"), (1, "for rank 0")],
)
def test_a_rank_that_never_comes_is_named(start, rank_program, rank, words):
    status, _, report = start(
        *step(2)[rank], "STRETTO_STALL_TIMEOUT=0.2", rank_program, "sum"
    ).finish()
    assert (status, report.count("\n")) == (1, 1)
    assert words in report


def test_a_torch_distributed_script_gets_its_local_rank_as_an_argument(stretto, tmp_path):
    (tmp_path / "script.py").write_text(
        "import argparse, torch, torch.distributed as dist\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--local-rank', type=int, required=True)\n"
        "parser.add_argument('--scale', type=float)\n"
        "flags = parser.parse_args()\n"
        "dist.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))\n"
        "model(torch.tensor([flags.local_rank * flags.scale])).backward()\n"
        "print(flags.local_rank, model.module.weight.grad.item())\n"
        "dist.destroy_process_group()\n"
    )
    command = [sys.executable, tmp_path / "script.py", "--scale", "3"]
    job = Job([stretto, "run", "-n", "2", "--local-rank", "--", *command])
    assert job.finish()[:2] == (0, ["[rank 0] 0 1.5", "[rank 1] 1 1.5"])


def test_deepspeed_spells_it_with_an_underscore(stretto):
    job = Job([stretto, "run", "-n", "2", "--local_rank", "echo", "x"])
    assert job.finish()[1] == ["[rank 0] x --local_rank=0", "[rank 1] x --local_rank=1"]


@pytest.mark.parametrize("flags", [["-n", 3], ["--hosts", "localhost:2"], ["--log-dir", "logs"]])
def test_train_refuses_flags_that_only_a_launcher_can_honour(start, stretto, flags):
    status, _, report = start(*step(2)[1], stretto, "demo", *flags).finish()
    assert status == 2
    assert (
        f"srun has started this as rank 1 of 2, so it launches nothing: drop {flags[0]}" in report
    )


def test_train_started_alone_launches_only_if_asked(start, stretto):
    (task,) = step(1)
    assert start(*task, stretto, "demo", "--dry-run").finish()[1] == [f"0 {HOST} 0"]
    launching = start(*task, stretto, "demo", "--dry-run", "--hosts", "localhost:2")
    assert launching.finish()[1] == ["0 localhost 0", "1 localhost 1"]
