"""Restarts, snapshots and preemption on real processes of one host."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from test_faults import HOSTS
from test_run_jobs import PATIENCE, parent_of, start  # noqa: F401

KILLED = "rank 1 (localhost) was killed by SIGKILL"
RESTARTED = f"stretto: {KILLED}; restarting on 3 ranks\n"
FOREVER = 10**9
SEGMENTS = Path("/proc/sysvipc/shm")


@pytest.fixture
def events(tmp_path):
    return tmp_path / "new" / "events.jsonl"


@pytest.fixture
def count(start, counting_rank, events):  # noqa: F811
    """Starts three ranks of the counting program."""

    def count(steps, act, *flags, wrapper=()):
        return start("-n", 3, "--events", events, *flags, "--", *wrapper, counting_rank, steps, act)

    return count


def finish(job):
    """Keeps what readline() has buffered, and the order of lines."""
    out = [line.split("] ")[1] for line in job.launcher.stdout.read().splitlines()]
    err = job.launcher.stderr.read()
    status = job.launcher.wait(PATIENCE)
    assert job.processes() == []
    return status, out, err


def noted(events):
    lines = [json.loads(line) for line in events.read_text().splitlines()]
    assert all(line.pop("time") > 1e9 for line in lines)
    return lines


def test_a_killed_rank_costs_no_step(count, events, tmp_path):
    job = count(8, "hold", "--max-restarts", 1, "--log-dir", tmp_path)
    ranks = job.ready(3)
    held = [os.readlink(link) for link in Path(f"/proc/{parent_of(ranks[0])}/fd").iterdir()]
    assert held.count("/memfd:stretto-snapshot (deleted)") == 6
    os.kill(ranks[1], signal.SIGKILL)
    assert finish(job) == (0, ["from 5 on 3", "right after 1"], RESTARTED)
    assert noted(events) == [
        {"event": "failure", "cause": KILLED},
        {"event": "restart", "restarts": 1, "ranks": 3, "hosts": ["localhost"]},
    ]
    assert (tmp_path / "rank-0.log").read_text().startswith(f"ready {ranks[0]}\nfrom 5")


def test_a_frozen_rank_is_replaced(count):
    job = count(8, "hold", "--max-restarts", 1, "--heartbeat-timeout", 2)
    os.kill(job.ready(3)[2], signal.SIGSTOP)
    status, out, err = finish(job)
    assert (status, out) == (0, ["from 5 on 3", "right after 1"])
    assert err.startswith("stretto: rank 2 (localhost) has been silent for 2 s")


def test_a_rank_that_freezes_before_it_joins_is_replaced_as_soon(count):
    script = '[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ] || kill -STOP $$; exec "$@"'
    flags = ["--max-restarts", 1, "--heartbeat-timeout", 2]
    status, out, err = finish(count(2, "", *flags, wrapper=["sh", "-c", script, "sh"]))
    assert (status, out) == (0, ["from 0 on 3", "right after 1"])
    assert err.startswith("stretto: rank 1 (localhost) has been silent for 2 s")


def test_an_injected_fault_fires_once_and_may_strike_a_spare(start, rank_program):  # noqa: F811
    hosts = ["--hosts", "a,b,c,d", "-n", 2, *HOSTS[2:], "--max-restarts", 2]
    faults = ["--fault", "lose-host:host=b,step=3", "--fault", "lose-host:rank=1,step=5"]
    status, out, err = finish(start(*hosts, *faults, rank_program, "steps"))
    assert (status, out[-1]) == (0, "step 10")
    assert (err.count("fires on rank 1"), err.count("restarting on 2 ranks")) == (2, 2)


@pytest.mark.parametrize(
    ("flags", "wrapper"),
    [(["--snapshot-every", "off"], []), ([], ["prlimit", "--fsize=2000000"])],
    ids=["off", "no room"],
)
def test_without_snapshots_a_restart_begins_afresh(count, flags, wrapper):
    job = count(8, "hold", "--max-restarts", 1, *flags, wrapper=wrapper)
    os.kill(job.ready(3)[1], signal.SIGKILL)
    assert finish(job) == (0, ["from 0 on 3", "right after 1"], RESTARTED)


def test_progress_renews_the_restarts(count):
    status, out, err = finish(count(10, "crash", "--max-restarts", 2))
    assert (status, err) == (0, RESTARTED * 3)
    assert out == ["from 3 on 3", "from 6 on 3", "from 9 on 3", "right after 3"]


def test_a_step_that_always_fails_ends_the_job(count, events):
    status, _, err = finish(count(8, "stuck", "--max-restarts", 2, "--snapshot-every", "off"))
    assert status == 137
    assert err == RESTARTED * 2 + f"stretto: {KILLED}; gave up after 2 restarts without progress\n"
    assert [line["event"] for line in noted(events)] == ["failure", "restart"] * 2 + ["failure"]


def run(stretto, *words):
    command = [stretto, "run", *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    return result.returncode, result.stdout, result.stderr


def test_a_killed_rank_leaves_no_segment_of_shared_memory(stretto):
    script = "import ctypes, os; print(ctypes.CDLL(None).shmget(0, 4096, 0o600)); os.abort()"
    status, out, _ = run(stretto, "-n", 1, "prlimit", "--core=0", sys.executable, "-c", script)
    segment = int(out.split()[-1])
    assert (status, segment >= 0) == (128 + signal.SIGABRT, True)
    assert str(segment) not in [row.split()[1] for row in SEGMENTS.read_text().splitlines()]


def test_any_program_is_restarted_and_the_first_cause_leads(stretto):
    script = "exit $((TORCHELASTIC_RESTART_COUNT + 5))"
    status, _, err = run(stretto, "-n", 1, "--max-restarts", 1, "sh", "-c", script)
    assert status == 5
    assert err.endswith(
        "exited with status 5; gave up after 1 restart without progress, "
        "when rank 0 (localhost) exited with status 6\n"
    )


@pytest.mark.parametrize(("act", "status"), [("misuse", 2), ("sum", 0)])
def test_a_mistake_or_a_success_is_not_retried_or_noted(stretto, rank_program, events, act, status):
    result = run(stretto, "-n", 2, "--max-restarts", 3, "--events", events, rank_program, act)
    assert result[0] == status
    assert "restart" not in result[2]
    assert not events.parent.exists()


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--max-restarts", "-1", "not a whole number"),
        ("--min-ranks", "3", "starts with only 2"),
        ("--snapshot-every", "0", "is not auto, off or a number"),
        ("--snapshot-every", "5s", "is not auto, off or a number"),
        ("--events", ".", "it is a folder"),
        ("--events", f"{__file__}/events", "it is not in a folder"),
    ],
)
def test_bad_flags_start_nothing(stretto, flag, value, cause):
    status, out, err = run(stretto, "-n", 2, f"{flag}={value}", "echo", "started")
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("targets", "number"),
    [
        ([0], signal.SIGUSR1),
        ([1], signal.SIGUSR1),
        ([2], signal.SIGUSR1),
        ([3], signal.SIGINT),
        ([0, 1, 2, 3], signal.SIGTERM),
    ],
    ids=["rank", "agent", "warden", "launcher", "all"],
)
def test_a_signal_to_any_process_makes_all_ranks_save(count, events, targets, number):
    job = count(FOREVER, "heed", "--max-restarts", 1)
    family = job.ready(3)[:1]
    for _ in range(3):
        family.append(parent_of(family[-1]))
    for target in reversed(targets):
        os.kill(family[target], number)
    status, out, err = finish(job)
    assert (status, err) == (128 + number, f"stretto: saved on {number.name}\n")
    assert out == out[:1] * 3
    assert noted(events) == [{"event": "stop", "status": status, "cause": err[9:-1]}]


def test_the_signal_spares_a_wrapper(count):
    job = count(FOREVER, "heed", wrapper=["sh", "-c", '"$@"; echo wrapped', "sh"])
    job.ready(3)
    job.launcher.send_signal(signal.SIGUSR1)
    status, out, _ = finish(job)
    assert (status, out.count("wrapped")) == (138, 3)


def test_ranks_that_save_have_the_stall_timeout(count):
    job = count(FOREVER, "dawdle", "--stall-timeout", 6, "--max-restarts", 1)
    job.ready(3)
    job.launcher.terminate()
    assert "saving" in job.launcher.stdout.readline()
    job.launcher.terminate()
    status, _, err = finish(job)
    assert status == 143
    assert err.startswith("stretto: stopped by SIGTERM, and its ranks had not saved after 6 s")


def test_a_second_ctrl_c_does_not_wait_for_the_save(count):
    job = count(FOREVER, "dawdle", "--max-restarts", 1)
    job.ready(3)
    job.launcher.send_signal(signal.SIGINT)
    assert "saving" in job.launcher.stdout.readline()
    time.sleep(0.05)  # Any sooner, it would count as a copy of the first.
    job.launcher.send_signal(signal.SIGINT)
    assert finish(job)[::2] == (130, "stretto: stopped by SIGINT\n")


def test_a_rank_that_dies_while_saving_is_not_waited_for(count):
    job = count(FOREVER, "dawdle", "--max-restarts", 1)
    ranks = job.ready(3)
    job.launcher.terminate()
    assert "saving" in job.launcher.stdout.readline()
    os.kill(ranks[1], signal.SIGKILL)
    assert finish(job)[::2] == (143, f"stretto: stopped by SIGTERM, and {KILLED}\n")


def test_an_interrupt_is_never_retried(count):
    job = count(8, "hold", "--max-restarts", 3)
    job.ready(3)
    job.launcher.send_signal(signal.SIGUSR1)
    assert finish(job) == (138, [], "stretto: stopped by SIGUSR1\n")


def test_a_lone_process_saves_and_reports_by_itself(counting_rank):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([counting_rank, "100000", "heed"], **pipes) as process:
        assert "ready" in process.stdout.readline()
        process.terminate()
        assert process.communicate(timeout=PATIENCE)[1] == "stretto: saved on SIGTERM\n"
    assert process.returncode == 143
