"""The machine under test, and jobs on it that end by the script's deadline."""

import json
import os
import shutil
import subprocess
import sys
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


def events_of(run: Path) -> list[str]:
    return [str(each["event"]) for each in read_lines(run / "events.jsonl")]


@dataclass(frozen=True)
class Machine:
    gpus: int
    scratch: Path
    deadline: float
    """On the monotonic clock."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def has_bf16(self) -> bool:
        """Whether `stretto train` takes it by default."""
        return self.gpus > 0 and torch.cuda.get_device_capability() >= (8, 0)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def command(self, *words: str, program: str = "stretto") -> Command:
        """Of the bundle's program, or of the checkout's, on the LibTorch of this Python."""
        found = shutil.which(program, path=f"{ROOT / 'bin'}:{os.environ.get('PATH', '')}")
        if found is None:
            raise Failed(f"there is no {ROOT / 'bin' / program}")
        folders = [str(Path(torch.__file__).parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        modules = [str(ROOT / "bench"), str(ROOT / "packages"), os.environ.get("PYTHONPATH")]
        paths = {"LD_LIBRARY_PATH": folders, "PYTHONPATH": modules}
        variables = {name: ":".join(filter(None, path)) for name, path in paths.items()}
        return Command([found, *words], variables)

    def python(self, ranks: int, module: str) -> list[str]:
        """The words that make `stretto` run a module on each rank."""
        local = ["-x", "GLOO_SOCKET_IFNAME=lo", "-x", "NCCL_SOCKET_IFNAME=lo"]
        launch = [*self.launch_flags(ranks), *local, "--max-restarts=0"]
        return ["run", *launch, "--", sys.executable, "-Wignore", "-m", module]

    def launch_flags(self, ranks: int) -> list[str]:
        sharing = ["--share-gpus"] if 0 < self.gpus < ranks else []
        return [f"--ranks={ranks}", f"--hosts=localhost:{ranks}", *sharing]

    def patience(self, seconds: float) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Failed("the time was up before it could start")
        return min(seconds, left)

    def call(self, *words: str, program: str = "stretto") -> str:
        """Returns what it printed."""
        command = self.command(*words, program=program)
        try:
            result = subprocess.run(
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
        if result.returncode:
            raise Failed(f"it exited with status {result.returncode}\n{result.stdout[-2000:]}")
        return result.stdout

    def train(self, ranks: int, flags: list[str], out: Path | None = None) -> Path:
        """Returns the run's folder. Unless the flags allow one, a restart cannot hide a failure."""
        out = out or self.new_folder() / "run"
        restarts = [] if any("--fault" in flag for flag in flags) else ["--max-restarts=0"]
        place = [
            *self.launch_flags(ranks),
            "--stall-timeout=30",
            f"--device={self.device}",
            f"--out={out}",
        ]
        self.call("train", *place, *restarts, *flags)
        return out

    def first_steps(self, words: list[str], count: int) -> Metrics:
        """Ends the job once it has done them, so that it never saves its gigabytes."""
        folder = self.new_folder()
        deadline = time.monotonic() + self.patience(150)
        command = self.command(*words, f"--steps={10**6}", f"--out={folder / 'run'}")
        with Processes([command], folder / "log", grace_seconds=5) as job:
            while len(metrics := read_lines(folder / "run/metrics.jsonl")) < count:
                job.check(deadline)
                time.sleep(0.1)
            if "restart" in events_of(folder / "run"):
                raise job.failure("it failed, and was restarted")
        return metrics[:count]
