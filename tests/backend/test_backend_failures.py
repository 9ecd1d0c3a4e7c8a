"""A failure under `init_process_group("stretto")` is an exception that names ranks and calls."""

import os
import re
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from forked_ranks import PATIENCE, on_ranks


def error_of(call, *arguments, **options):
    with pytest.raises(dist.DistBackendError) as caught:
        call(*arguments, **options)
    return re.sub(r" \([\w.-]+\)", "", str(caught.value))  # Without the host's name.


def different_calls(rank):
    call = (dist.broadcast, torch.ones(3), 0) if rank == 2 else (dist.all_reduce, torch.ones(3))
    error = error_of(*call)
    dist.destroy_process_group()
    dist.init_process_group("stretto", f"file://{Path.cwd()}/again", world_size=3, rank=rank)
    dist.all_reduce(count := torch.ones(1))
    return error, count.item()


def test_ranks_that_call_different_collectives_are_named_and_can_start_again(tmp_path):
    for error, count in on_ranks(3, tmp_path, different_calls):
        assert re.search(
            "rank 2 called broadcast of 3 float32 from rank 0 where rank [01] called all_reduce of "
            "3 float32",
            error,
        )
        assert count == 3


def one_is_signalled(rank, victim, number):
    if rank == victim:
        for _ in range(2):
            dist.recv(torch.ones(1))
        os.kill(os.getpid(), number)
    work = dist.all_reduce(torch.ones(2), async_op=True)
    dist.isend(torch.ones(1), victim)
    with pytest.raises(RuntimeError, match="all_reduce failed"):
        work.get_future().wait()
    return error_of(work.wait)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_is_named(tmp_path, victim):
    for error in on_ranks(3, tmp_path, one_is_signalled, victim, signal.SIGKILL, lost=[victim]):
        assert re.match(
            f"all_reduce failed on rank .: rank {victim}.* (dropped out|was lost)", error
        )


@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_named(tmp_path, victim):
    options = {"lost": [victim], "STRETTO_HEARTBEAT_TIMEOUT": "3"}
    for error in on_ranks(3, tmp_path, one_is_signalled, victim, signal.SIGSTOP, **options):
        assert re.match(f"all_reduce failed on rank .: rank {victim}.* silent for 3 s", error)
        assert "STRETTO_HEARTBEAT_TIMEOUT" in error


def one_is_late(rank):
    group = dist.new_group(timeout=timedelta(seconds=2))
    dist.barrier()
    if rank == 1:
        time.sleep(PATIENCE)
    start = time.monotonic()
    return error_of(dist.all_reduce, torch.ones(5), group=group), time.monotonic() - start


def test_the_timeout_names_the_rank_that_has_not_come(tmp_path):
    answers = on_ranks(3, tmp_path, one_is_late, lost=[1])
    assert max(seconds for _, seconds in answers) >= 2
    for error, _ in answers:
        assert (
            "stalled for 2 s: rank 1 has not reached all_reduce of 5 float32, where ranks" in error
        )


def waits_twice(rank):
    tensor = torch.ones(1)
    if rank == 1:
        dist.recv(tensor, 0)
        return dist.all_reduce(tensor)
    work = dist.all_reduce(tensor, async_op=True)
    error = error_of(work.wait, timedelta(milliseconds=50))
    dist.send(torch.ones(1), 1)
    work.wait()
    return error, tensor.item()


def test_a_wait_that_times_out_fails_nothing_else(tmp_path):
    error = "rank 0 timed out after waiting 0.05 s for all_reduce"
    assert on_ranks(2, tmp_path, waits_twice) == [(error, 2), None]


def one_has_finished(rank, call):
    dist.barrier()
    if rank == 0:
        return error_of(getattr(dist, call), torch.ones(1), 1)


@pytest.mark.parametrize("call", ["broadcast", "send", "recv"])
def test_nobody_waits_for_a_rank_that_has_finished(tmp_path, call):
    error, _ = on_ranks(2, tmp_path, one_has_finished, call)
    assert re.match(f"{call} failed on rank 0: .*rank 1 left the job", error)


def interrupted_in_destroy(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(PATIENCE)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1.5)  # Rank 0's coordinator is waiting for rank 1 then.
    with pytest.raises(KeyboardInterrupt):
        dist.destroy_process_group()
        time.sleep(PATIENCE)
    return "lives"


def test_a_signal_in_destroy_is_an_exception(tmp_path):
    assert on_ranks(2, tmp_path, interrupted_in_destroy, lost=[1]) == ["lives"]


def alone(rank):
    options = {"rank": 0, "world_size": 3, "timeout": timedelta(seconds=0.5)}
    return error_of(dist.init_process_group, "stretto", store=dist.HashStore(), **options)


def test_init_names_the_ranks_that_have_not_come(tmp_path):
    error = "rank 0 waited 0.5 s for ranks 1, 2 to join the process group"
    assert on_ranks(1, tmp_path, alone, init=None) == [error]


SCRIPT = """
import sys, torch, torch.distributed as dist
dist.init_process_group("stretto")
if dist.get_rank() == 1:
    dist.all_reduce(torch.ones(1), group=dist.new_group(), async_op=True) if "{0}" else None
    {1}
dist.barrier()
"""


@pytest.mark.parametrize(
    ("has_open_call", "ending", "status"), [("", "sys.exit(3)", 3), ("yes", "1 / 0", 1)]
)
def test_the_launcher_blames_the_rank_that_ended_first(stretto, has_open_call, ending, status):
    words = [
        stretto,
        "run",
        "-n2",
        "--",
        sys.executable,
        "-c",
        SCRIPT.format(has_open_call, ending),
    ]
    result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == status
    assert re.search(rf"stretto: rank 1 \S+ exited with status {status}", result.stderr)
