"""Processes that are started together, and that are paused and ended with all they started."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from contest import Failed

ROOT = Path(__file__).resolve().parent.parent
PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)


def family(process: int) -> list[int]:
    """A process and its descendants, parents first."""
    children: list[str] = []
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{process}/task").glob("*/children"):
            children += file.read_text().split()
    return [process, *(each for child in children for each in family(int(child)))]


def is_running(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def send(number: signal.Signals, processes: Iterable[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


class Processes:
    """`grace_seconds` is for descendants that tidy up and exit once the commands are killed."""

    def __init__(self, commands: list[Command], log: Path, grace_seconds: float = 0) -> None:
        self._log = log
        self._grace_seconds = grace_seconds
        with log.open("w") as output:
            # In a group of their own, so that the kernel hangs them up if they are left paused.
            self._started = [
                subprocess.Popen(
                    command.words,
                    env=os.environ | command.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
                for command in commands
            ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        members = self.members()
        self.resume()
        for process in self._started:
            process.kill()
            process.wait()
        deadline = time.monotonic() + self._grace_seconds
        while time.monotonic() < deadline and any(map(is_running, members)):
            time.sleep(0.01)
        send(signal.SIGKILL, filter(is_running, members))
        for member in members:
            for left_by_openmp in Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{member}_*"):
                left_by_openmp.unlink(missing_ok=True)

    def members(self) -> list[int]:
        living = (process.pid for process in self._started if process.poll() is None)
        return [member for process in living for member in family(process)]

    def pause(self) -> None:
        send(signal.SIGSTOP, self.members())

    def resume(self) -> None:
        send(signal.SIGCONT, reversed(self.members()))

    def check(self, deadline: float) -> None:
        """Raises if a command has ended, or if the monotonic clock has passed the deadline."""
        for process in self._started:
            if (status := process.poll()) is not None:
                raise self.failure(f"it exited with status {status}")
        if time.monotonic() > deadline:
            raise self.failure("it took too long")

    def finish(self) -> str:
        """Waits for all commands to succeed, and returns their output."""
        for process in self._started:
            try:
                if status := process.wait(PATIENCE_SECONDS):
                    raise self.failure(f"it exited with status {status}")
            except subprocess.TimeoutExpired:
                raise self.failure("it took too long") from None
        return self._log.read_text(errors="replace")

    def failure(self, what: str) -> Failed:
        last_words = self._log.read_text(errors="replace").splitlines()[-8:]
        return Failed("\n      ".join([what, *last_words]))
