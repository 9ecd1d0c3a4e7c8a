"""`stretto run` on programs that know nothing of Stretto."""

import json
import os
import pty
import subprocess
import sys

import pytest

AWKWARD = ["a b", "", "'\"\\", "$(id) `id` *", "two\nlines", "[a,b]", "--", "-n", "++", "é\udcff"]


@pytest.fixture
def run(stretto):
    def run(*arguments, env=None, **options):
        inherited = {name: text for name, text in os.environ.items() if name != "OMP_NUM_THREADS"}
        return subprocess.run(
            [stretto, "run", *map(str, arguments)],
            env=inherited | (env or {}),
            capture_output=True,
            text=True,
            timeout=120,
            **options,
        )

    return run


def python(code):
    return ["--", sys.executable, "-S", "-c", f"import json, os, sys\n{code}"]


def by_rank(result):
    """What each rank printed as JSON."""
    assert (result.returncode, result.stderr) == (0, "")
    lines = sorted(result.stdout.splitlines())
    return [json.loads(line.removeprefix(f"[rank {rank}] ")) for rank, line in enumerate(lines)]


ENVIRONMENT = python("print(json.dumps(dict(os.environ)))")


def test_ranks_get_the_variables_of_torchrun(run):
    ranks = by_rank(run("-n", 3, *ENVIRONMENT, env={"RANK": "9"}))
    assert [rank["RANK"] for rank in ranks] == ["0", "1", "2"]
    for rank in ranks:
        assert rank["LOCAL_RANK"] == rank["RANK"]
        assert (rank["WORLD_SIZE"], rank["LOCAL_WORLD_SIZE"], rank["GROUP_RANK"]) == ("3", "3", "0")
        assert rank["MASTER_ADDR"] == "127.0.0.1"
        assert int(rank["MASTER_PORT"]) == int(ranks[0]["MASTER_PORT"]) > 0
        assert rank["STRETTO_TERMINAL"] == "0"


@pytest.mark.parametrize(
    ("flags", "env", "threads"),
    [
        ([], {}, "1"),
        (["--threads", 5], {"OMP_NUM_THREADS": "3"}, "5"),
        ([], {"OMP_NUM_THREADS": "3"}, "3"),
    ],
)
def test_threads(run, flags, env, threads):
    core = {min(os.sched_getaffinity(0))}
    (rank,) = by_rank(
        run(
            "-n", 1, *flags, *ENVIRONMENT, env=env, preexec_fn=lambda: os.sched_setaffinity(0, core)
        )
    )
    assert rank["OMP_NUM_THREADS"] == rank["MKL_NUM_THREADS"] == threads


def test_arguments_arrive_byte_for_byte(run):
    ranks = by_rank(run("-n", 2, *python("print(json.dumps(sys.argv[1:]))"), *AWKWARD))
    assert ranks == [AWKWARD, AWKWARD]


def test_variables_arrive_byte_for_byte(run):
    flags = [part for index, text in enumerate(AWKWARD) for part in ("-x", f"V{index}={text}")]
    (rank,) = by_rank(run("-n", 1, *flags, "-x", "KEPT", *ENVIRONMENT, env={"KEPT": "a=b"}))
    assert [rank[f"V{index}"] for index in range(len(AWKWARD))] == AWKWARD
    assert rank["KEPT"] == "a=b"


@pytest.mark.parametrize("name", ["run", "agent", "--help"])
def test_a_program_may_have_any_name(run, tmp_path, name):
    (tmp_path / name).write_text('#!/bin/sh\necho "$PWD $1"\n')
    (tmp_path / name).chmod(0o755)
    result = run("-n", 1, "-x", f"PATH={tmp_path}", "--", name, "x", cwd=tmp_path)
    assert result.stdout == f"[rank 0] {tmp_path} x\n"


def test_output_is_whole_ordered_and_logged(run, tmp_path):
    script = "seq 100000; printf unfinished >&2"
    result = run("-n", 3, "--log-dir", tmp_path / "a" / "b", "--", "sh", "-c", script)
    numbers = [str(number) for number in range(1, 100001)]
    for rank in range(3):
        tag = f"[rank {rank}] "
        lines = [line for line in result.stdout.splitlines() if line.startswith(tag)]
        assert lines == [tag + number for number in numbers]
        assert f"{tag}unfinished\n" in result.stderr
        log = (tmp_path / "a" / "b" / f"rank-{rank}.log").read_text()
        assert "unfinished" in log
        assert log.replace("unfinished", "").split() == numbers


def test_ranks_learn_that_output_is_a_terminal(stretto):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as output:
        command = [stretto, "run", "-n", "1", "--", "printenv", "STRETTO_TERMINAL"]
        subprocess.run(command, stdout=output, check=True, timeout=120)
        assert shown.readline().strip() == b"[rank 0] 1"


@pytest.mark.parametrize(
    ("act", "status", "report"),
    [("exit 7", 7, "exited with status 7"), ("kill -USR1 $$", 138, "was killed by SIGUSR1")],
)
def test_the_first_failure_gives_the_status(run, act, status, report):
    script = f"if [ $RANK = 1 ]; then echo last words >&2; {act}; fi; exec sleep 600"
    result = run("-n", 3, "--", "sh", "-c", script)
    assert result.returncode == status
    assert result.stderr == f"[rank 1] last words\nstretto: rank 1 (localhost) {report}\n"


def test_a_dry_run_starts_nothing(run, tmp_path):
    result = run("-n", 2, "--dry-run", "--log-dir", "logs", "--", "touch", "ran", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "0 localhost 0\n1 localhost 1\n")
    assert list(tmp_path.iterdir()) == []


def test_ranks_outnumber_the_gpus_only_if_they_may_share(run):
    one_gpu = {"CUDA_VISIBLE_DEVICES": "3"}
    show = ["--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES $STRETTO_SHARE_GPUS"]
    assert run("-n", 2, *show, env=one_gpu).returncode == 2
    assert run("-n", 2, "--share-gpus", *show, env=one_gpu).stdout.count("3 1\n") == 2


def test_without_a_gpu_there_is_one_rank(run):
    result = run("--dry-run", "true", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout == "0 localhost 0\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run -n 4 -- no-such-program", 'cannot run "no-such-program": No such file'),
        ("run -- /dev/null", "Permission denied"),
        ("run -n 2", "name a program"),
        ("run --rnaks 2 -- true", '"--rnaks"'),
        ("run -n 0 -- true", "from 1 to 65536"),
        ("run -n 100000 -- true", "from 1 to 65536"),
        ("run -n two -- true", '"two"'),
        ("run --heartbeat-timeout nan -- true", "--heartbeat-timeout"),
        ("run --stall-timeout -1 -- true", "--stall-timeout"),
        ("run -x NOT_SET_ANYWHERE -- true", "NOT_SET_ANYWHERE"),
        ("run -x =1 -- true", "names no variable"),
        ("run --log-dir /dev/null/logs -- true", "/dev/null/logs"),
        ("walk", '"walk"'),
        ("", "name a command"),
        ("agent", "no ticket"),
    ],
)
def test_a_wrong_call_gets_one_line(stretto, arguments, cause):
    result = subprocess.run(
        [stretto, *arguments.split()], input="", capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("stretto: ")
    assert cause in line


def test_the_command_loads_neither_libtorch_nor_ucx(stretto):
    libraries = subprocess.check_output(["ldd", stretto], text=True)
    assert "libc.so" in libraries
    assert "libtorch" not in libraries
    assert "libucp" not in libraries
    assert subprocess.check_output([stretto, "--version"], text=True).startswith("stretto 0.")
