"""The contests in messaging: collectives, and messages between actors."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from contest import Contest, Entry, Failed, Missing, Target
from processes import ROOT, Command, Processes
from trainers import RANKS, STRETTO, TUNED_MALLOC, free_port, meeting_at, python_variables

BUILT = ROOT / "build/bench"
# Open MPI allocates in each reduction. All get it, so that all have their data in the same pages.
MALLOC = {"GLIBC_TUNABLES": TUNED_MALLOC}
Program = Callable[[], list[Command]]


def compiled(name: str, compiler: str, package: str, *flags: str) -> str:
    program, source = BUILT / name, ROOT / f"bench/native/{name}.cpp"
    newest = max(path.stat().st_mtime for path in (source, source.with_name("timing.hpp")))
    if not program.exists() or program.stat().st_mtime < newest:
        if not shutil.which(compiler, path=os.defpath):
            raise Missing(f"install g++ and {package}")
        command = [compiler, "-std=c++17", "-O2", str(source), "-o", str(program), *flags]
        # The system's libraries go with its own linker, not with that of the project's environment.
        result = subprocess.run(command, env={"PATH": os.defpath}, capture_output=True, text=True)
        if result.returncode:
            errors = re.findall("error.*", result.stderr)
            raise Missing("; ".join([f"it needs {package}", *errors[:1]]))
    return str(program)


def stretto_run(ranks: int, program: str, variables: dict[str, str]) -> list[Command]:
    launcher = [str(STRETTO), "run", f"-n{ranks}", "--threads=1", "--"]
    return [Command([*launcher, str(BUILT / program)], variables)]


def open_mpi() -> list[Command]:
    program = compiled("mpi_collectives", "mpicxx", "libopenmpi-dev", "-DOMPI_SKIP_MPICXX")
    flags = f"--allow-run-as-root --oversubscribe --bind-to core -n {RANKS} --mca btl self,vader"
    return [
        Command(["mpirun", *flags.split(), "--mca", "oob_tcp_if_include", "lo", program], MALLOC)
    ]


def torch_distributed(backend: str) -> list[Command]:
    variables = python_variables("lo") | meeting_at("127.0.0.1")
    # One rank's warning could land in the middle of the other's figure.
    words = [sys.executable, "-Wignore", "-m", "peers.collectives", backend]
    return [Command(words, variables | {"RANK": str(rank)}) for rank in range(RANKS)]


def caf(threads: int) -> list[Command]:
    program = compiled("caf_actors", "g++", "libcaf-dev", "-lcaf_core", "-pthread")
    return [Command([program, str(threads)])]


@contextmanager
def started(commands: list[Command]) -> Iterator[Processes]:
    with tempfile.TemporaryDirectory() as folder, Processes(commands, Path(folder, "log")) as each:
        yield each


@cache
def launch(program: Program, number: int) -> dict[str, float]:
    """One launch gives a round's figures for several contests."""
    with started(program()) as processes:
        lines = re.findall(r"(\S+) (\d[\d.e+]*)$", processes.finish(), re.M)
    return {name: float(value) for name, value in lines}


@contextmanager
def reading(program: Program, figure: str, scale: float = 1) -> Iterator[Callable[[], float]]:
    program()  # It says now what is missing.
    rounds = itertools.count()
    yield lambda: scale * launch(program, next(rounds))[figure]


@contextmanager
def ucx_perftest() -> Iterator[Callable[[], float]]:
    """Its server listens on every interface until its client connects."""

    def round_trip() -> float:
        port = free_port()
        words = f"ucx_perftest -t ucp_am_lat -s 8 -n 200000 -f -p {port}".split()
        variables = {"UCX_TLS": "sysv,cma,self"}
        with started([Command(words, variables)]):
            wait_until_listening(port)
            with started([Command([*words, "127.0.0.1"], variables)]) as client:
                mean_one_way = client.finish().strip().splitlines()[-1].split()[3]
        return 2 * float(mean_one_way)

    if not shutil.which("ucx_perftest"):
        raise Missing("ucx_perftest comes with UCX")
    yield round_trip


def wait_until_listening(port: int) -> None:
    deadline = time.monotonic() + 30
    while not re.search(f":{port:04X} 0+:0000 0A", Path("/proc/net/tcp").read_text()):
        if time.monotonic() > deadline:
            raise Failed("its server did not start")
        time.sleep(0.01)


def collectives() -> Iterator[tuple[str, Contest]]:
    programs: dict[str, Program] = {
        "open-mpi": open_mpi,
        "stretto": partial(stretto_run, RANKS, "bench_collectives", MALLOC),
        "backend": partial(torch_distributed, "stretto"),
        "gloo": partial(torch_distributed, "gloo"),
    }
    operations = ["all-reduce", "all-gather", "reduce-scatter"]
    cases = [(each, "64MiB", Target("stretto", "open-mpi", at_most=1)) for each in operations]
    cases += [(each, "1MiB", Target("stretto", "open-mpi", at_most=2)) for each in operations]
    cases += [("all-reduce", "8B", Target("stretto", "gloo", at_most=1 / 10))]
    settings = "2 ranks of one host, with a malloc that keeps freed memory, in huge pages. "
    settings += "Open MPI is bound to cores. The back end and Gloo are called from Python."
    through_torch = {"64MiB": 1 / 3, "1MiB": 1, "8B": 1 / 5}
    for operation, size, target in cases:
        figure = f"{operation}-{size}"
        unit, scale = ("ms", 1e-3) if size == "64MiB" else ("us", 1)
        entries: dict[str, Entry] = {
            name: partial(reading, program, figure, scale) for name, program in programs.items()
        }
        title = "a call from the user's thread, on fp32"
        targets = [target, Target("backend", "gloo", at_most=through_torch[size])]
        yield f"collectives/{figure}", Contest(title, unit, entries, targets, 5, settings)


def actors() -> Iterator[tuple[str, Contest]]:
    ranks = partial(stretto_run, RANKS, "bench_actors", {})
    yield (
        "actors/round-trip",
        Contest(
            "a message of 8 bytes to an actor on another rank, and one back",
            "us",
            {"stretto": partial(reading, ranks, "round-trip"), "ucx-perftest": ucx_perftest},
            [Target("stretto", "ucx-perftest", at_most=5)],
            rounds=5,
            settings="Both use active messages in shared memory. ucx_perftest never sleeps.",
        ),
    )
    programs: dict[str, Program] = {
        "caf-1-thread": partial(caf, 1),
        "stretto": partial(stretto_run, 1, "bench_actors", {}),
        "caf-2-threads": partial(caf, 2),
    }
    targets = [Target("stretto", name, at_least=1) for name in programs if name != "stretto"]
    for balls in (1, 1000):
        entries: dict[str, Entry] = {
            name: partial(reading, each, f"messages-{balls}") for name, each in programs.items()
        }
        title = f"messages between two actors of one process, {balls} under way at once"
        settings = "CAF has its defaults, apart from the number of threads."
        yield f"actors/messages-{balls}", Contest(title, "M/s", entries, targets, 5, settings)


@cache
def python_actor(name: str) -> list[Command]:
    """Ray looks for the outside world as it starts. So each gets a network with only loopback."""
    alone = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        raise Missing("it needs unshare, ip, and the right to make a network namespace")
    program = [sys.executable, "-Wignore", "-m", "peers.actors", name]
    if name == "stretto":
        launcher = [str(STRETTO), "run", f"-n{RANKS}", "--threads=1", "--"]
        return [Command([*alone, *launcher, *program], python_variables("lo"))]
    words = [sys.executable, str(ROOT / "tools/libraries.py"), name.partition("-")[0]]
    installed = subprocess.run(words, stdout=subprocess.PIPE, text=True)
    if installed.returncode:
        raise Missing("pip could not install it")
    variables = python_variables("lo", Path(installed.stdout.strip()))
    return [Command([*alone, *program], variables | {"RAY_USAGE_STATS_ENABLED": "0"})]


def publishing_job() -> list[Command]:
    launcher = [str(STRETTO), "run", "-n3", "--threads=1", "--independent=2", "--"]
    return [Command([*launcher, sys.executable, "-m", "peers.publishing"], python_variables("lo"))]


def python_actors() -> Iterator[tuple[str, Contest]]:
    programs = {x: partial(python_actor, x) for x in ("stretto", "ray", "ray-numpy", "monarch")}
    settings = "Each has its defaults. ray-numpy sends an array in place of the tensor."
    for figure, what, unit, scale, most in [
        ("round-trip", "a number", "us", 1, 1 / 5),
        ("64MiB", "a tensor of 64 MiB", "ms", 1e-3, 1 / 2),
    ]:
        entries: dict[str, Entry] = {
            name: partial(reading, each, figure, scale) for name, each in programs.items()
        }
        title = f"a request with {what} to a Python actor in another process, and its reply"
        targets = [Target("stretto", "ray", at_most=most)]
        yield f"python-actors/{figure}", Contest(title, unit, entries, targets, 3, settings)
    settings = "2 learners of 1 thread under fsdp, and a generator that pulls every version."
    for figure, title, unit, names, target in [
        (
            "step",
            "a step on 25M parameters",
            "ms",
            ["silent", "publishing"],
            ("publishing", "silent"),
        ),
        (
            "bytes",
            "what the generator receives, to its own size",
            "x",
            ["received"],
            ("received", None),
        ),
    ]:
        entries = {name: partial(reading, publishing_job, name) for name in names}
        targets = [Target(*target, at_most=1.05)]
        yield f"publishing/{figure}", Contest(title, unit, entries, targets, 3, settings)


def contests() -> dict[str, Contest]:
    return dict([*collectives(), *actors(), *python_actors()])
