"""Runs your trainer under faults, from a test. pytest has `launch` as `stretto_launch`."""

import importlib.util
import inspect
import json
import os
import pickle
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

import _stretto

from ._errors import UsageError
from ._mesh import share_sizes
from ._world import join

# Called as `CMD HOST COMMAND`, it runs the command here.
_LOCAL_SHELL = """sh -c 'exec sh -c "exec $1"'"""


@dataclass(frozen=True)
class Report:
    status: int
    """The exit status of `stretto run`."""
    cause: str
    """Of the first failure, even if the job recovered. Empty if there was none."""
    restarts: int
    restarts_alone: int
    """Of independent ranks, which `restarts` leaves out."""
    faults: list[str]
    """Those that fired, in that order."""
    seed: int
    results: list[Any] = field(repr=False)
    """What the function returned on each rank, or None."""
    output: str = field(repr=False)
    """All that the launcher and the ranks printed."""


def choose_seed() -> int:
    """That of STRETTO_SEED, or else a random one."""
    return int(os.environ.get("STRETTO_SEED") or secrets.randbits(32))


def launch(
    program: Callable[..., object] | Sequence[str | os.PathLike[str]],
    /,
    *arguments: object,
    ranks: int = 2,
    hosts: int = 1,
    faults: Sequence[str] = (),
    max_restarts: int | None = None,
    independent: Sequence[int] = (),
    flags: Sequence[str] = (),
    seed: int | None = None,
    check: bool = True,
    timeout: float = 600,
) -> Report:
    """Runs a job on real ranks. A fault that never fires raises AssertionError.

    Args:
        program: A command, or a function at the top of a module, which each rank calls with its
            World and the arguments. `torch.manual_seed` has been given the same number on all.
        hosts: The ranks are divided among this many: localhost, or else host0, host1 and so on.
            Each is an agent on this machine, so that it can be lost or cut off.
        faults: As `--fault` takes them.
        max_restarts: By default, one for each fault.
        flags: Further words for `stretto run`.
        seed: Draws the numbers that faults give as ranges. By default STRETTO_SEED, or any.
        check: Whether a job that fails raises AssertionError.
        timeout: The seconds after which the job is killed, and the test fails.
    """
    __tracebackhide__ = True
    if not 1 <= hosts <= ranks:
        raise UsageError(f"a job cannot have {ranks} ranks on {hosts} hosts")
    faults = [faults] if isinstance(faults, str) else list(faults)
    seed = choose_seed() if seed is None else seed
    names = ["localhost"] if hosts == 1 else [f"host{number}" for number in range(hosts)]
    slots = zip(names, share_sizes(ranks, hosts), strict=True)
    with tempfile.TemporaryDirectory(prefix="stretto-test-") as name:
        folder = Path(name)
        words = [_command(), "run", "--hosts", ",".join(f"{host}:{n}" for host, n in slots)]
        words += ["--rsh", _LOCAL_SHELL, "--address", "127.0.0.1", f"--events={folder}/events"]
        words += [f"--max-restarts={len(faults) if max_restarts is None else max_restarts}"]
        words += [f"--fault={each}" for each in faults]
        words += [f"--independent={each}" for each in independent]
        words += [*flags, "--", *_rank_command(program, arguments, folder)]
        status, output = _execute(words, seed, timeout, folder / "output")
        report = _report(status, output, seed, folder)

    problem = None
    if status is None:
        problem = f"the job had not ended after {timeout} s"
    elif status != 0 and check:
        problem = f"the job ended with status {status}"
    elif unfired := Counter(faults) - Counter(report.faults):
        problem = f"the fault {next(iter(unfired))} never fired"
    if problem:
        raise AssertionError(
            f"{problem}; replay it with STRETTO_SEED={seed}. It printed:\n{output}"
        )
    return report


def _command() -> str:
    """That of this installation comes first."""
    beside = os.pathsep.join([str(Path(_stretto.__file__).with_name("bin")), os.environ["PATH"]])
    if (found := shutil.which("stretto", path=beside)) is None:
        raise UsageError("the command `stretto` is not on PATH")
    return found


def _rank_command(program: Any, arguments: tuple[object, ...], folder: Path) -> list[str]:
    if not callable(program):
        if isinstance(program, str):
            raise UsageError("give a command as a list of words")
        return [str(each) for each in (*program, *arguments)]
    module = inspect.getmodule(program.func if isinstance(program, partial) else program)
    try:
        call = pickle.dumps((program, arguments))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"the ranks import the function and unpickle its arguments, so define it at the top "
            f"of a module: {error}"
        ) from error
    assert module is not None
    (folder / "call").write_bytes(pickle.dumps((sys.path, module.__name__, module.__file__, call)))
    return [sys.executable, "-c", "import stretto.testing as t; t._be_rank()", str(folder)]


def _be_rank() -> None:
    folder = Path(sys.argv[1])
    sys.path[:], name, file, call = pickle.loads((folder / "call").read_bytes())
    if name == "__main__" or name not in sys.modules:
        # pytest may have imported it by its path. A script must not take itself for the main one.
        spec = importlib.util.spec_from_file_location(
            "__mp_main__" if name == "__main__" else name, file
        )
        assert spec is not None and spec.loader is not None
        sys.modules[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    program, arguments = pickle.loads(call)
    world = join()
    torch.manual_seed(0)
    unfinished = folder / f"unfinished-{world.rank}"
    torch.save(program(world, *arguments), unfinished)
    unfinished.rename(folder / f"result-{world.rank}")


def _execute(words: list[str], seed: int, timeout: float, log: Path) -> tuple[int | None, str]:
    """The status is None after the timeout. Killing the launcher ends the whole job."""
    variables = os.environ | {"STRETTO_SEED": str(seed)}
    with log.open("wb") as file:
        try:
            status = subprocess.call(
                words,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=variables,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            status = None
    return status, log.read_text(errors="replace")


def _report(status: int | None, output: str, seed: int, folder: Path) -> Report:
    lines = (folder / "events").read_text().splitlines() if (folder / "events").exists() else []

    def of_kind(kind: str, key: str) -> list[Any]:
        return [event[key] for event in map(json.loads, lines) if event["event"] == kind]

    # A job that was refused before it started records no event.
    causes = of_kind("failure", "cause") or [
        output.rpartition("stretto: ")[2].strip() if status else ""
    ]
    files = {int(each.name.partition("-")[2]): each for each in folder.glob("result-*")}
    results = [
        torch.load(files[rank], weights_only=False) if rank in files else None
        for rank in range(max(files, default=-1) + 1)
    ]
    return Report(
        status or 0,
        causes[0],
        max(of_kind("restart", "restarts"), default=0),
        len(of_kind("replace", "rank")),
        of_kind("fault", "fault"),
        seed,
        results,
        output,
    )
