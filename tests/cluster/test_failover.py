"""A detached job outlives any of its hosts, and ends on the bits of an unbroken run.

`./dev soak` gives the same test 100 faults at random, which STRETTO_SEED draws.
"""

import os
import random
import re
import signal
import subprocess
import time
from dataclasses import replace

import pytest
from namespaces import PATIENCE, eventually
from resume_support import Run
from train_support import call

SAME_BITS = ("--reproducible", "--clip", 0.5)
HEARTBEAT_TIMEOUT = 3


class Job:
    def __init__(self, cluster, run):
        self.cluster, self.run = cluster, run
        self.hostfile = cluster.folder / "hosts"
        self.hostfile.write_text("a\nb\nc\n")
        flags = ["--detach", "--hostfile", self.hostfile, "--max-ranks", 3, "--start-timeout", 4]
        flags += ["--heartbeat-timeout", HEARTBEAT_TIMEOUT, "--checkpoint-every", 50, *SAME_BITS]
        started = cluster.hosts[0].run(*run.words(*flags), env=self.variables())
        assert started.returncode == 0, started.stderr
        self.name = started.stdout.strip()

    def variables(self):
        return {"HOME": str(self.cluster.home), "XDG_STATE_HOME": ""}

    def start(self, host, command):
        return host.start(self.run.stretto, command, self.name, env=self.variables())

    def ask(self, host, command="status"):
        return self.start(host, command).communicate(timeout=PATIENCE)[0]

    def output_on(self, host):
        jobs = self.cluster.home / ".local/state/stretto" / host.name
        return (jobs / self.name / "output").read_text()

    def coordinator(self):
        name = re.search(r"coordinator: (\w+)", self.ask(self.cluster.hosts[0]))[1]
        return next(host for host in self.cluster if host.name == name)

    def starts(self):
        return self.run.events("start") if (self.run.folder / "events.jsonl").exists() else []

    def await_steps(self, ranks=None, after=0):
        """Until ranks that are a later start than that many have taken some steps."""
        metrics, size = self.run.folder / "metrics.jsonl", None

        def has_stepped():
            nonlocal size
            time.sleep(0.05)
            starts = self.starts()
            if len(starts) <= after or ranks not in (None, starts[-1]["ranks"]):
                return False
            size = size or metrics.stat().st_size or 1
            return metrics.stat().st_size > size + 2000

        eventually(has_stepped)


def ranks_on(host):
    return [process for process, name in host.processes().items() if name == "stretto-rank"]


def strike(job, kind, host, other):
    """Returns once the job has gone on, the fault is over, and all three hosts work again."""
    cluster, starts = job.cluster, len(job.starts())
    if kind in ("kill", "freeze"):
        os.kill(ranks_on(host)[0], signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        return job.await_steps(3, starts)
    if kind == "part":
        cluster.part(host, other)
    # The peers of a host that crashes hear of it, and those of one that is lost do not.
    if kind in ("cut", "lose"):
        cluster.cut(host)
    if kind in ("lose", "crash"):
        host.power_off()
    eventually(lambda: len(job.starts()) > starts)
    assert kind != "cut" or ranks_on(host) == []
    job.await_steps(2, starts)
    starts = len(job.starts())
    if kind == "part":
        cluster.rejoin(host, other)
    elif kind == "cut":
        cluster.mend(host)
    else:
        cluster.power_on(host)
    job.hostfile.touch()
    return job.await_steps(3, starts)


@pytest.fixture
def job(cluster, stretto, setting, tmp_path):
    endless = replace(setting, steps=10**7, val_data=None, eval_every=None)
    job = Job(cluster, Run(stretto, endless, tmp_path / "broken"))
    job.await_steps(3)
    return job


def expect_the_bits_of_an_unbroken_run(job, tmp_path):
    assert job.ask(job.cluster.hosts[2], "stop") == f"{job.name}: ended with status 143\n"
    numbers = job.run.numbers()
    assert [line["step"] for line in numbers] == list(range(1, len(numbers) + 1))
    alone = replace(job.run, folder=tmp_path / "unbroken")
    words = alone.words(*SAME_BITS, "--stop-at", len(numbers))
    assert job.cluster.hosts[0].start(*words, stdout=subprocess.DEVNULL).wait() == 0
    assert numbers == alone.numbers()
    weights = []
    for run in job.run, alone:
        last = run.folder / f"checkpoints/step-{len(numbers)}"
        assert call(run.stretto, "export", last, run.folder / "export").returncode == 0
        weights.append((run.folder / "export/model.safetensors").read_bytes())
    assert weights[0] == weights[1]


def test_a_job_outlives_its_coordinators_host_and_a_broken_path(job, tmp_path):
    a, b, c = job.cluster
    attached = job.start(a, "attach")
    assert attached.stdout.readline()

    strike(job, "part", b, c)
    failure = job.run.events("failure")[0]
    assert re.match(
        r"the data path between rank 1 \(b\) and rank 2 \(c\) .*out c$", failure["cause"]
    )

    strike(job, "cut", a, None)
    assert "a has lost touch with most of the job's hosts (b, c)" in job.output_on(a)
    assert job.coordinator() is b
    assert "last failure: the coordinator on a was lost" in job.ask(a)

    strike(job, "lose", b, None)
    assert job.coordinator().name in "ac"
    expect_the_bits_of_an_unbroken_run(job, tmp_path)
    assert attached.communicate(timeout=PATIENCE)[0].count("coordinates the job now") == 2
    assert attached.returncode == 143


@pytest.mark.skipif("STRETTO_SOAK_FAULTS" not in os.environ, reason="./dev soak runs it")
def test_soak(job, tmp_path):
    seed = int(os.environ.get("STRETTO_SEED", random.randrange(1 << 32)))
    dice, began = random.Random(seed), time.monotonic()
    print(f"STRETTO_SEED={seed}")
    for number in range(1, int(os.environ["STRETTO_SOAK_FAULTS"]) + 1):
        kind = dice.choice(["kill", "freeze", "lose", "crash", "cut", "part"])
        host, other = dice.sample(job.cluster.hosts, 2)
        whose = " (the coordinator's)" if host is job.coordinator() else ""
        print(f"{time.monotonic() - began:5.0f} s, fault {number}: {kind} {host.name}{whose}")
        strike(job, kind, host, other)
    print(job.ask(job.cluster.hosts[0]))
    expect_the_bits_of_an_unbroken_run(job, tmp_path)
