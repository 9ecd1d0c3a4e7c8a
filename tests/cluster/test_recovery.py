"""A job that loses a host, with its memory, goes on from the copies on the others."""

import json
import os
import signal
import subprocess
from dataclasses import replace

import pytest
from namespaces import BLACK_HOLE, PATIENCE, eventually
from resume_support import Run


@pytest.fixture
def count(cluster, stretto, counting_rank, tmp_path):
    """Starts the counting program from host a, and waits until it has saved step 5."""

    def count(hosts, ranks, *flags, program=(8, "hold")):
        words = ["--hosts", hosts, "-n", ranks, "--max-restarts", 1, "--heartbeat-timeout", 3]
        words += ["--events", tmp_path / "events", *flags, counting_rank, *program]
        job = cluster.hosts[0].start(stretto, "run", *words)
        lines = [job.stdout.readline() for _ in range(ranks)]
        assert sum("ready" in line for line in lines) == ranks, job.communicate(timeout=PATIENCE)
        return job

    return count


def finish(job):
    out, err = job.stdout.read(), job.stderr.read()
    return job.wait(PATIENCE), out.replace("[rank 0] ", "").splitlines(), err


def casts(tmp_path):
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    return [(event["ranks"], event["hosts"]) for event in events if event["event"] == "restart"]


def test_a_spare_takes_the_place_of_a_lost_host(cluster, count, tmp_path):
    _, b, c = cluster
    job = count("b:2,a,c:2", 3)
    assert c.processes() == {}
    b.power_off()
    assert finish(job)[:2] == (0, ["from 5 on 3", "right after 1"])
    assert casts(tmp_path) == [(3, ["c", "a"])]
    eventually(lambda: [host.processes() for host in cluster if host is not b] == [{}, {}])


def test_without_a_spare_the_job_goes_on_with_fewer_ranks(cluster, count, tmp_path):
    job = count("a,b:2,c", 4, "--min-ranks", 2)
    cluster.cut(cluster.hosts[1])
    status, out, err = finish(job)
    assert (status, out) == (0, ["from 5 on 2", "right after 1"])
    assert "(b) has been silent" in err or "on b has been silent" in err
    assert casts(tmp_path) == [(2, ["a", "c"])]
    eventually(lambda: set(cluster.hosts[1].processes().values()) <= {"sshd", "sshd-session"})


def test_a_spare_that_does_not_start_is_passed_over(cluster, count, tmp_path):
    job = count(f"a,b,{BLACK_HOLE},c", 2, "--start-timeout", 4)
    cluster.hosts[1].power_off()
    assert finish(job)[:2] == (0, ["from 5 on 2", "right after 1"])
    assert casts(tmp_path) == [(2, ["a", BLACK_HOLE]), (2, ["a", "c"])]


def test_too_few_slots_end_the_job(cluster, count):
    job = count("a,b:2", 3, "--min-ranks", 2)
    cluster.hosts[1].power_off()
    status, out, err = finish(job)
    assert status != 0
    assert out == []
    assert err.endswith("; 1 slot is left, and the job needs 2; see --min-ranks\n")


def test_a_signal_to_every_process_of_the_launchers_host_spares_ssh(cluster, count):
    job = count("b,c", 2, program=(10**9, "heed"))
    for process, _ in sorted(cluster.hosts[0].processes().items(), reverse=True):
        os.kill(process, signal.SIGTERM)
    assert finish(job)[::2] == (143, "stretto: saved on SIGTERM\n")


def test_an_elastic_run_takes_a_host_back_and_keeps_its_bits(cluster, stretto, setting, tmp_path):
    a, b, _ = cluster
    endless = replace(setting, steps=10**6, val_data=None, eval_every=None)
    job, alone = (Run(stretto, endless, tmp_path / name) for name in ("elastic", "alone"))
    flags = ["--hosts", "a,b,c", "--max-ranks", 3, "--heartbeat-timeout", 3, "--start-timeout", 4]
    launcher = a.start(*job.words("--reproducible", *flags), stdout=subprocess.DEVNULL)
    metrics = job.folder / "metrics.jsonl"
    eventually(lambda: metrics.exists() and metrics.read_text().count("\n") > 20)
    cluster.cut(b)
    eventually(lambda: job.events("restore"))
    cluster.mend(b)
    eventually(lambda: len(job.events("restore")) == 2)
    os.kill(min(pid for pid, name in a.processes().items() if name == "stretto"), signal.SIGTERM)
    assert "b answers again" in launcher.communicate(timeout=PATIENCE)[1]
    assert [each["hosts"] for each in job.events("restart")] == [["a", "c"]]
    assert [each["hosts"] for each in job.events("resize")] == [["a", "c", "b"]]
    alone.train("--reproducible", "--stop-at", job.numbers()[-1]["step"])
    assert job.numbers() == alone.numbers()
