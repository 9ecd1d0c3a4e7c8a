"""Jobs across hosts: who can get in, how they end, and that no host keeps a process of theirs."""

import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest
from namespaces import BLACK_HOLE, PATIENCE, children_of, eventually
from test_run_jobs import PARENT, parent_of, sums


@pytest.fixture
def start(cluster, stretto):
    """Starts a job from host a, and waits until that many ranks are ready."""

    def start(ranks, *words):
        job = cluster.hosts[0].start(stretto, "run", *words)
        for _ in range(ranks):
            assert "ready" in job.stdout.readline(), job.communicate(timeout=PATIENCE)
        return job

    return start


def signal_launcher(job, number):
    (launcher,) = children_of(job.pid)
    os.kill(launcher, number)


def finish(job):
    report = job.communicate(timeout=PATIENCE)[1]
    return job.returncode, report


def named(host, name):
    return [process for process, found in host.processes().items() if found == name]


def test_ctrl_c_stops_every_host(cluster, start):
    job = start(3, "--hosts", "a,b,c", "sh", "-c", PARENT)
    signal_launcher(job, signal.SIGINT)
    assert finish(job) == (130, "stretto: stopped by SIGINT\n")
    assert not any(named(host, "sleep") for host in cluster)
    eventually(lambda: cluster.processes() == {})


def test_ctrl_c_does_not_wait_for_a_host_to_answer(cluster, start):
    job = start(0, "--hosts", f"b,{BLACK_HOLE}", "--start-timeout", 600, "true")
    eventually(lambda: named(cluster.hosts[1], "stretto"))
    signal_launcher(job, signal.SIGINT)
    assert finish(job) == (130, "stretto: stopped by SIGINT\n")
    eventually(lambda: cluster.processes() == {})


def test_a_killed_launcher_leaves_nothing(cluster, start):
    job = start(3, "--hosts", "a,b,c", "sh", "-c", PARENT)
    signal_launcher(job, signal.SIGKILL)
    finish(job)
    eventually(lambda: cluster.processes() == {})


def test_a_terminal_that_closes_leaves_nothing(cluster, stretto):
    screen, terminal = pty.openpty()
    command = ["setsid", "--ctty", stretto, "run", "--hosts", "a,b", "sh", "-c", PARENT]
    job = cluster.hosts[0].start(*command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert all(b"ready" in shown.readline() for _ in range(2))
    assert job.wait(PATIENCE) == 128 + signal.SIGHUP
    eventually(lambda: cluster.processes() == {})


def test_a_killed_rank_is_named_with_its_host(cluster, start, rank_program):
    job = start(4, "--hosts", "a:2,b,c", rank_program, "spin")
    os.kill(*named(cluster.hosts[1], "test_rank"), signal.SIGKILL)
    status, report = finish(job)
    assert status == 137
    assert report.endswith("stretto: rank 2 (b) was killed by SIGKILL\n")
    eventually(lambda: cluster.processes() == {})


def test_a_lost_ssh_ends_the_job(cluster, start):
    job = start(2, "--hosts", "a,b", "sh", "-c", PARENT)
    os.kill(*named(cluster.hosts[0], "ssh"), signal.SIGKILL)
    assert finish(job) == (1, "stretto: the agent on b was lost: the connection closed\n")
    eventually(lambda: cluster.processes() == {})


def test_a_frozen_agent_leaves_nothing(cluster, start, rank_program):
    job = start(1, "--hosts", "b", "--heartbeat-timeout", 2, rank_program, "idle")
    os.kill(parent_of(*named(cluster.hosts[1], "test_rank")), signal.SIGSTOP)
    assert finish(job)[1].startswith("stretto: the agent on b has been silent for 2 s")
    eventually(lambda: cluster.processes() == {})


def test_a_host_that_is_cut_off_is_named_and_ends_its_own_ranks(cluster, start):
    job = start(2, "--hosts", "a,b", "--heartbeat-timeout", 2, "sh", "-c", PARENT)
    a, b, _ = cluster
    cluster.cut(b)
    assert finish(job)[1].startswith("stretto: the agent on b has been silent for 2 s")
    assert a.processes() == {}
    eventually(lambda: set(b.processes().values()) <= {"sshd", "sshd-session"})


def test_two_jobs_share_hosts_but_not_a_fixed_port(start, run, rank_program):
    first = start(2, "--hosts", "a,b", "--port", 7000, rank_program, "spin")
    second = run("--hosts", "a,b", rank_program, "sum")
    assert (second.returncode, sorted(second.stdout.splitlines()), second.stderr) == sums(2)
    third = run("--hosts", "a,b", "--port", 7000, "true")
    assert third.returncode == 2
    assert "port 7000: Address already in use" in third.stderr
    assert first.poll() is None


def ticket_of(host):
    (rank,) = named(host, "test_rank")
    variables = Path(f"/proc/{rank}/environ").read_bytes()
    path = re.search(rb"STRETTO_TICKET=([^\0]+)", variables)[1].decode()
    return Path(f"/proc/{rank}/root{path}").read_bytes()


def test_the_secret_is_in_no_command_variable_or_log(cluster, start, rank_program, tmp_path):
    flags = ["--hosts", "a,b", "--port", 7000, "--rsh", "ssh -v", "--log-dir", tmp_path]
    job = start(2, *flags, rank_program, "idle")
    port = (7000).to_bytes(2, "little")
    secret, same = (ticket_of(host).partition(port)[2][:32] for host in cluster.hosts[:2])
    assert secret == same
    assert len(set(secret)) > 16

    everyone = [process for host in cluster for process in host.processes()]
    shown = [Path(f"/proc/{each}/{part}") for each in everyone for part in ("cmdline", "environ")]
    texts = [path.read_bytes() for path in shown]
    signal_launcher(job, signal.SIGTERM)
    texts += [text.encode() for text in job.communicate(timeout=PATIENCE)]
    texts += [path.read_bytes() for path in [*tmp_path.iterdir(), *cluster.folder.glob("*/*.log")]]
    assert not any(secret in text or secret.hex().encode() in text.lower() for text in texts)


GARBAGE = """
import socket
for bytes in (b"", b"GET / HTTP/1.1\\r\\n\\r\\n", b"\\xff" * 4, b"\\x44\\0\\0\\0" + b"x" * 68):
    with socket.create_connection(("a", 7000)) as caller:
        caller.sendall(bytes)
"""


def test_garbage_and_a_stale_rank_change_nothing(cluster, start, rank_program, tmp_path):
    _, b, c = cluster
    flags = ["--hosts", "a,b", "--port", 7000]
    earlier = start(2, *flags, rank_program, "idle")
    (tmp_path / "ticket").write_bytes(ticket_of(b))
    signal_launcher(earlier, signal.SIGTERM)
    finish(earlier)

    # The place that the old ticket names is still free.
    script = f'echo ready; until [ -e {tmp_path}/go ]; do sleep 0.01; done; exec "$0" sum'
    job = start(2, *flags, "sh", "-c", script, rank_program)
    assert c.run(sys.executable, "-c", GARBAGE).returncode == 0
    stale = b.run(rank_program, "sum", env={"STRETTO_TICKET": str(tmp_path / "ticket")})
    assert stale.returncode == 1
    assert "cannot join the job" in stale.stderr
    (tmp_path / "go").touch()
    out, report = job.communicate(timeout=PATIENCE)
    assert (job.returncode, sorted(out.splitlines()), report) == sums(2)
