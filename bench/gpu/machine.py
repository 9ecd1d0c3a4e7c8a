"""The machine under test, and jobs on it that end by the script's deadline."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from contest import Failed
from processes import ROOT, Command, Processes

type Metrics = list[dict[str, float]]
# A check returns what it found, or raises Failed or Missing.
type Checks = dict[str, Callable[[], str]]


def read_lines(path: Path) -> Metrics:
    """Without a last line that is still being written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@dataclass(frozen=True)
class Machine:
    gpus: int
    scratch: Path
    deadline: float
    """On the monotonic clock."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def command(self, *words: str) -> Command:
        """Of the bundle's `stretto`, or of the checkout's, on the LibTorch of this Python."""
        program = shutil.which("stretto", path=f"{ROOT / 'bin'}:{os.environ.get('PATH', '')}")
        if program is None:
            raise Failed(f"there is no {ROOT / 'bin/stretto'}")
        folders = [str(Path(torch.__file__).parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        variables = {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
        return Command([program, *words], variables | {"PYTHONPATH": str(ROOT / "bench")})

    def launch_flags(self, ranks: int) -> list[str]:
        sharing = ["--share-gpus"] if 0 < self.gpus < ranks else []
        return [f"--ranks={ranks}", f"--hosts=localhost:{ranks}", *sharing]

    def patience(self, seconds: float) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Failed("the time was up before it could start")
        return min(seconds, left)

    def call(self, *words: str) -> subprocess.CompletedProcess[str]:
        command = self.command(*words)
        try:
            return subprocess.run(
                command.words,
                env=os.environ | command.variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=self.patience(60),
                check=False,
            )
        except subprocess.TimeoutExpired as late:
            said = (late.output or b"").decode(errors="replace")
            raise Failed(f"it took over {late.timeout:.0f} s\n{said[-2000:]}") from None

    def train(self, ranks: int, flags: list[str]) -> Path:
        """Returns the run's folder. Unless the flags allow one, a restart cannot hide a failure."""
        out = self.new_folder() / "run"
        restarts = [] if any("--fault" in flag for flag in flags) else ["--max-restarts=0"]
        place = [
            *self.launch_flags(ranks),
            "--stall-timeout=30",
            f"--device={self.device}",
            f"--out={out}",
        ]
        result = self.call("train", *place, *restarts, *flags)
        if result.returncode:
            raise Failed(f"it exited with status {result.returncode}\n{result.stdout[-2000:]}")
        return out

    def first_steps(self, words: list[str], count: int) -> Metrics:
        """Ends the job once it has done them, so that it never saves its gigabytes."""
        folder = self.new_folder()
        deadline = time.monotonic() + self.patience(100)
        command = self.command(*words, f"--steps={10**6}", f"--out={folder / 'run'}")
        with Processes([command], folder / "log", grace_seconds=5) as job:
            while len(metrics := read_lines(folder / "run/metrics.jsonl")) < count:
                job.check(deadline)
                time.sleep(0.1)
        return metrics[:count]
