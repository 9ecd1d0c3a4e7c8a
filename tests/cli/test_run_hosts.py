"""Where `stretto run` puts ranks, as far as that shows without other hosts."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def run(stretto, tmp_path):
    def run(*arguments, env=None, text=None):
        if text is not None:
            (tmp_path / "hosts.txt").write_bytes(text.encode())
        own = ("SLURM_", "CUDA_VISIBLE")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        return subprocess.run(
            [stretto, "run", *map(str, arguments)],
            cwd=tmp_path,
            env=inherited | (env or {}),
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


def layout(result):
    """Each rank's host and local rank, as in "a0 a1 b0"."""
    assert (result.returncode, result.stderr) == (0, "")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [row[0] for row in rows] == [str(rank) for rank in range(len(rows))]
    return " ".join(host + local for _, host, local in rows)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "a0 a1 b0 b1 b2"),
        ("-n 3", "a0 a1 b0"),
        ("--include b:0,2@a", "a0 a1 b0 b1"),
        ("--exclude a@b:1 -n 1", "b0"),
    ],
)
def test_ranks_fill_the_hosts_in_order(run, flags, expected):
    text = "\ufeff# Ours\r\n\r\nada@a\tslots = 2 # old\r\nb:2\r\nb"
    for hosts in (["--hostfile", "hosts.txt"], ["--hosts", "a:2,b:3"]):
        assert layout(run(*hosts, *flags.split(), "--dry-run", "true", text=text)) == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--hostfile", "hosts.txt"], 'hosts.txt:2: "b slot=4": unknown key "slot"; did you mean'),
        (["--hostfile", "absent"], "absent: cannot be read as a hostfile: No such file"),
        (["--hostfile", "."], "is a folder"),
        (["--hostfile", "/dev/null"], "names no host"),
        (["--hostfile", "/dev/zero"], "over 4 MiB"),
        (["--hostfile", ""], "--hostfile"),
        (["--hosts", ""], "--hosts"),
        (["--hosts", "a", "--hostfile", "hosts.txt"], "excludes"),
        (["--hosts", "n[1-999999999]"], "more than 4096 hosts"),
        (["--hosts", "localhost:2", "-n", 3], "only 2 slots"),
        (["-n", 257], "from 1 to 256"),
        (["--include", "b"], "b is not among the hosts"),
        (["--hosts", "b", "--rsh", "no-such-shell"], 'cannot run "no-such-shell"'),
        (["--hosts", "b", "--rsh", "'ssh"], "a quote is not closed"),
        (["--address", "here"], "not an IP address"),
        (["--port", 65536], "--port"),
    ],
)
def test_a_mistake_gets_one_line_and_starts_nothing(run, tmp_path, flags, cause):
    result = run(*flags, "--", "touch", "ran", text="localhost\nb slot=4\n")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert cause in line
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("devices", "entries"),
    [("2,6,7", "2,6,7"), (" 2, 6 ,7", "2,6,7"), ("GPU-a,GPU-b,MIG-c,-1,4", "GPU-a,GPU-b,MIG-c")],
)
def test_local_rank_i_gets_entry_i(run, devices, entries):
    env = {"CUDA_VISIBLE_DEVICES": devices}
    result = run("-n", 3, "sh", "-c", "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES", env=env)
    assert sorted(result.stdout.splitlines()) == [f"[rank {i}] {i} {entries}" for i in range(3)]
    for flags in ([], ["--dry-run"]):
        result = run("-n", 4, *flags, "echo", "started", env=env)
        assert (result.returncode, result.stdout) == (2, "")
        assert "needs 4 GPUs for its ranks, and CUDA_VISIBLE_DEVICES=" in result.stderr


def test_slots_become_visible_devices(run):
    flags = ["--hosts", "localhost:4", "--include", "localhost:3,1"]
    assert run(*flags, "printenv", "CUDA_VISIBLE_DEVICES").stdout.count("] 1,3\n") == 2


def allocation(nodes, tasks, **more):
    """Its scontrol is a stand-in that prints $DETAILS."""
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": nodes, "SLURM_TASKS_PER_NODE": tasks}
    return job | {"PATH": f"{Path(__file__).parent / 'slurm'}:{os.environ['PATH']}"} | more


UNEVEN = "Nodes=a Mem=0 GRES=gpu:2(IDX:0-1)\nNodes=b Mem=0 GRES=gpu:1(IDX:3)"


@pytest.mark.parametrize(
    ("env", "flags", "expected"),
    [
        (allocation("g[08-09],x", "2(x2),1"), [], "g080 g081 g090 g091 x0"),
        (allocation("a,b", "1(x2)", DETAILS=UNEVEN, SLURM_NTASKS="2"), [], "a0 a1 b0"),
        (allocation("a,b", "64(x2)", DETAILS=UNEVEN), [], "a0 a1 b0"),
        (allocation("a,b", "1,2", DETAILS=UNEVEN, SLURM_NTASKS="3"), [], "a0 b0 b1"),
        (allocation("a", "1"), ["-n", 2], "a0 a1"),
        (allocation("a,b", "1(x2)"), ["--hosts", "c"], "c0"),
    ],
)
def test_an_allocation_gives_the_hosts(run, env, flags, expected):
    assert layout(run(*flags, "--dry-run", "true", env=env)) == expected


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (allocation("a,b", "2(x3)"), "does not fit 2 hosts"),
        (allocation("a,b", "2)"), "SLURM_TASKS_PER_NODE"),
        (allocation("a[1-", "1"), "SLURM_JOB_NODELIST"),
        (allocation("a,b", "1(x2)", SLURM_STEP_NUM_TASKS="2"), "start it once"),
    ],
)
def test_an_allocation_that_cannot_be_used_is_refused(run, env, cause):
    result = run("--dry-run", "true", env=env)
    assert result.returncode == 2
    assert cause in result.stderr
