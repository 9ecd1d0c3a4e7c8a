"""Jobs on real processes: how they work, how they fail, and that they leave nothing behind."""

import contextlib
import os
import re
import signal
import subprocess
import time
import uuid
from pathlib import Path

import pytest

PATIENCE = 120
# The first child leaves the rank's session and its parent, as a daemon does.
PARENT = "(setsid sleep 600 &); sleep 600 & echo ready $$; wait"


class Job:
    """A launcher, and all that descends from it, known by a variable that they inherit."""

    def __init__(self, command):
        self.mark = uuid.uuid4().hex
        self.launcher = subprocess.Popen(
            command,
            env=os.environ | {"STRETTO_TEST_MARK": self.mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def ready(self, ranks):
        """Waits until that many ranks have said "ready PID", and returns the ids by rank."""
        lines = [self.launcher.stdout.readline() for _ in range(ranks)]
        assert all("ready" in line for line in lines), self.finish()
        return [int(line.split()[-1]) for line in sorted(lines)]

    def finish(self):
        out, err = self.launcher.communicate(timeout=PATIENCE)
        return self.launcher.returncode, sorted(out.splitlines()), err

    def processes(self):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in (folder / "environ").read_bytes():
                    found.append(int(folder.name))
        return found

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.launcher.wait()


@pytest.fixture
def start(stretto):
    jobs = []

    def start(*arguments):
        jobs.append(Job([stretto, "run", *map(str, arguments)]))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def parent_of(process):
    return int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])


def tcp_sockets(process):
    """The local address, remote address and state of each, as /proc shows them."""
    held = {os.readlink(link) for link in Path(f"/proc/{process}/fd").iterdir()}
    tables = Path(f"/proc/{process}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1:4] for row in rows if f"socket:[{row[9]}]" in held]


def sums(ranks):
    return 0, sorted(f"[rank {n}] sum {ranks * (ranks + 1) // 2}" for n in range(ranks)), ""


@pytest.mark.parametrize("ranks", [1, 8, 32])
def test_ranks_compute_together(start, rank_program, ranks):
    assert start("-n", ranks, "--", rank_program, "sum").finish() == sums(ranks)


def test_without_a_launcher_a_program_is_a_job_of_one(rank_program):
    assert subprocess.check_output([rank_program, "sum"], timeout=PATIENCE) == b"sum 1\n"


def test_a_rank_may_run_under_a_wrapper(start, rank_program):
    assert start("-n", 2, "--", "sh", "-c", '"$0" sum; true', rank_program).finish() == sums(2)


def test_two_jobs_run_at_once(start, rank_program):
    first = start("-n", 2, "--", rank_program, "spin")
    first.ready(2)
    assert start("-n", 3, "--", rank_program, "sum").finish() == sums(3)
    assert first.launcher.poll() is None


def test_one_host_uses_shared_memory_and_listens_on_loopback_alone(start, rank_program):
    job = start("-n", 3, "--", rank_program, "idle")
    ranks = job.ready(3)
    listening = [
        row for process in job.processes() for row in tcp_sockets(process) if row[2] == "0A"
    ]
    ((control, _, _),) = listening
    assert control.startswith("0100007F:")
    for rank in ranks:  # They have exchanged data, and have no socket that could have carried it.
        assert [row[1] for row in tcp_sockets(rank)] == [control]
        assert " rw-s " in Path(f"/proc/{rank}/maps").read_text()


def test_joining_installs_no_signal_handler(start, rank_program):
    assert start("-n", 1, "--", rank_program, "handlers").finish()[1] == ["[rank 0] handlers 0"]


def test_a_killed_rank_is_named_once(start, rank_program):
    job = start("-n", 4, "--", rank_program, "spin")
    os.kill(job.ready(4)[2], signal.SIGKILL)
    status, _, report = job.finish()
    assert (status, report) == (137, "stretto: rank 2 (localhost) was killed by SIGKILL\n")
    assert job.processes() == []


def test_a_frozen_rank_is_named(start, rank_program):
    job = start("-n", 2, "--heartbeat-timeout", 2, "--", rank_program, "idle")
    os.kill(job.ready(2)[1], signal.SIGSTOP)
    cause = "rank 1 (localhost) has been silent for 2 s; see --heartbeat-timeout"
    assert job.finish() == (1, [f"[rank 0] told: {cause}"], f"stretto: {cause}\n")
    assert job.processes() == []


def test_a_busy_rank_is_not_taken_for_a_frozen_one(start, rank_program):
    assert start("-n", 2, "--heartbeat-timeout", 2, rank_program, "hog").finish() == (0, [], "")


@pytest.mark.parametrize(
    ("act", "status", "cause"),
    [
        ("throw", 1, "failed: the disk is on fire"),
        ("actor", 1, 'failed: actor "muse" failed: out of ideas'),
        ("misuse", 2, "failed: no such file: data.txt"),
        ("quit", 1, "exited with status 0 without leaving the job"),
    ],
)
def test_the_first_cause_is_the_report(start, rank_program, act, status, cause):
    outcome = start("-n", 3, "--", rank_program, "wait", act).finish()
    assert (outcome[0], outcome[2]) == (status, f"stretto: rank 1 (localhost) {cause}\n")


@pytest.mark.parametrize(
    ("act", "cause"), [("misuse", "no such file: data.txt"), ("cuda", "GPU|CUDA|NVIDIA")]
)
def test_a_mistake_of_every_rank_gets_one_line(start, rank_program, act, cause):
    job = start("-n", 4, "-x", "CUDA_VISIBLE_DEVICES=", "--", rank_program, act)
    status, _, report = job.finish()
    (line,) = report.splitlines()
    assert status == 2
    assert re.search(cause, line)


def test_a_rank_that_never_joins_is_named(start, rank_program):
    script = '[ $RANK = 1 ] || exec "$0" sum'
    status, _, report = start("-n", 3, "--", "sh", "-c", script, rank_program).finish()
    assert status == 1
    assert report.startswith("stretto: rank 1 (localhost) exited without joining")


def test_a_rank_joins_only_once(start, rank_program):
    status, _, report = start("-n", 1, "sh", "-c", '"$0" sum; "$0" sum', rank_program).finish()
    assert status == 1
    assert "cannot join the job: this place in the job has been taken already" in report


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_job(start, number):
    job = start("-n", 2, "--", "sh", "-c", PARENT)
    job.ready(2)
    job.launcher.send_signal(number)
    assert job.finish() == (128 + number, [], f"stretto: stopped by {number.name}\n")
    assert job.processes() == []


def test_a_second_signal_kills_ranks_that_ignore_the_first(start):
    script = "trap 'echo ready $$' TERM; echo ready $$; while :; do sleep 600 & wait; done"
    job = start("-n", 1, "--", "sh", "-c", script)
    for _ in range(2):
        job.ready(1)
        job.launcher.terminate()
    assert job.finish()[0] == 143
    assert job.processes() == []


def test_a_signal_to_every_process_counts_once(start):
    script = "trap 'sleep 1; echo saved; exit' TERM; echo ready $$; sleep 600 & wait"
    job = start("-n", 1, "--", "sh", "-c", script)
    agent = parent_of(job.ready(1)[0])
    for process in (agent, job.launcher.pid):
        os.kill(process, signal.SIGTERM)
    assert job.finish() == (143, ["[rank 0] saved"], "stretto: stopped by SIGTERM\n")


@pytest.mark.parametrize("generations", [0, 1, 2, 3], ids=["rank", "agent", "warden", "launcher"])
def test_whichever_process_is_killed_nothing_stays(start, generations):
    job = start("-n", 2, "--", "sh", "-c", PARENT)
    ranks = job.ready(2)
    openmp_file = Path(f"/dev/shm/__KMP_REGISTERED_LIB_{ranks[1]}_{os.getuid()}")
    openmp_file.touch()
    victim = ranks[0]
    for _ in range(generations):
        victim = parent_of(victim)
    os.kill(victim, signal.SIGKILL)
    status, _, report = job.finish()
    assert status != 0
    assert len(report.splitlines()) == (victim != job.launcher.pid)
    eventually(lambda: job.processes() == [])
    assert not openmp_file.exists()


def test_a_frozen_agent_is_named(start):
    job = start("-n", 2, "--heartbeat-timeout", 2, "--", "sh", "-c", PARENT)
    os.kill(parent_of(job.ready(2)[0]), signal.SIGSTOP)
    assert job.finish()[2].startswith("stretto: the agent on localhost has been silent for 2 s")
    assert job.processes() == []


def test_children_do_not_outlive_a_job_that_ends_well(start):
    job = start("-n", 2, "--", "sh", "-c", "setsid sleep 600 &")
    assert job.finish() == (0, [], "")
    assert job.processes() == []


def test_output_that_nobody_reads_holds_a_rank_back_but_not_the_end(start):
    job = start("-n", 1, "--", "sh", "-c", "echo ready $$; exec yes")
    (rank,) = job.ready(1)
    eventually(lambda: "(yes) S" in Path(f"/proc/{rank}/stat").read_text())
    job.launcher.terminate()
    eventually(lambda: rank not in job.processes())
    assert job.finish()[0] == 143


def test_a_reader_that_goes_away_ends_the_job(start):
    job = start("-n", 2, "--", "yes")
    job.launcher.stdout.close()
    assert job.launcher.wait(PATIENCE) == 128 + signal.SIGPIPE
    eventually(lambda: job.processes() == [])
