"""Kills a training job again and again, and checks that it ends as an unbroken one does.

Most kills are SIGKILL to a rank at a random instant, some while it starts. A third are inside
saves, and a few take the launcher, after which the job is started again with --resume.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PATIENCE_SECONDS = 600
STEPS_PER_KILL = 6


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the job has stopped moving")
        time.sleep(0.002)


def shared_memory() -> set[str]:
    segments = Path("/proc/sysvipc/shm").read_text().splitlines()[1:]
    return set(os.listdir("/dev/shm")) | {line.split()[1] for line in segments}


class Job:
    def __init__(self, folder: Path, flags: list[str]) -> None:
        self.folder = folder
        self.flags = flags
        self.mark = uuid.uuid4().hex
        (folder / "tmp").mkdir(parents=True)

    def start(self, faults: list[str]) -> subprocess.Popen[bytes]:
        command = [ROOT / "build/bin/stretto", "train", "--out", self.folder / "run", "--resume"]
        variables = os.environ | {"STRETTO_SOAK": self.mark, "TMPDIR": str(self.folder / "tmp")}
        with (self.folder / "output").open("a") as output:
            words = [*map(str, command), *self.flags, *(f"--fault={spec}" for spec in faults)]
            return subprocess.Popen(words, env=variables, stdout=output, stderr=output)

    def processes(self, name: str = "") -> list[int]:
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_named = (folder / "comm").read_text().startswith(name)
                if is_named and self.mark.encode() in (folder / "environ").read_bytes():
                    found.append(int(folder.name))
        return found

    def lines(self, name: str) -> list[str]:
        path = self.folder / "run" / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def events(self, kind: str) -> list[str]:
        return [line for line in self.lines("events.jsonl") if json.loads(line)["event"] == kind]

    def outcome(self) -> dict[str, object]:
        metrics = [json.loads(line) for line in self.lines("metrics.jsonl")]
        scalars = json.loads((self.folder / "run/scalars.json").read_text())["scalars"]
        # Each start adds an event file.
        paths = (path for path in self.folder.rglob("*") if "tfevents" not in path.name)
        return {
            "curve": [(one["steps"], one["values"]) for one in scalars if one["tag"] == "loss"],
            "losses": [(line["step"], line["loss"], line["grad_norm"]) for line in metrics],
            "weights": (self.folder / "run/model/model.safetensors").read_bytes(),
            "files": {path.relative_to(self.folder) for path in paths},
        }


class Tormentor:
    def __init__(self, job: Job, faults: list[str], dice: random.Random) -> None:
        self.job = job
        self.faults = faults
        self.dice = dice
        self.launcher = job.start(faults)
        self.launchers_killed = 0

    def strike(self, step: int) -> None:
        wait_until(lambda: self.has_ended() or len(self.job.lines("metrics.jsonl")) >= step)
        time.sleep(self.dice.uniform(0, 0.01))
        if self.dice.random() < 0.1 and not self.has_ended():
            self.kill_launcher()
            return
        restarts = len(self.job.events("restart"))
        while not self.has_ended() and len(self.job.events("restart")) == restarts:
            for rank in self.dice.sample(ranks := self.job.processes("stretto-rank"), any(ranks)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rank, signal.SIGKILL)
            time.sleep(0.1)

    def kill_launcher(self) -> None:
        self.launcher.kill()
        self.launcher.wait()
        self.launchers_killed += 1
        fired = "".join(self.job.events("fault"))
        self.launcher = self.job.start([spec for spec in self.faults if f'"{spec}"' not in fired])

    def has_ended(self) -> bool:
        return self.launcher.poll() is not None


def soak(folder: Path, kills: int, seed: int, layout: list[str]) -> None:
    dice = random.Random(seed)
    last = kills * STEPS_PER_KILL
    flags = f"--model gpt2-tiny --steps {last + 50} --seq-len 16 --global-batch 6 --dropout 0.1"
    flags += f" --checkpoint-every 5 --snapshot-every 2 --max-restarts {kills} --threads 1"
    words = [*flags.split(), "--data", str(ROOT / "LICENSE"), *layout]
    unbroken, broken = Job(folder / "unbroken", words), Job(folder / "broken", words)
    assert unbroken.start([]).wait() == 0, (unbroken.folder / "output").read_text()

    memory_before = shared_memory()
    faults = [
        f"kill:rank={dice.randrange(2)},step={step},in={dice.choice(['checkpoint', 'snapshot'])}"
        for step in dice.sample(range(1, last), kills // 3)
    ]
    tormentor = Tormentor(broken, faults, dice)
    try:
        # Where a step comes twice, the second kill finds the ranks starting.
        for step in sorted(dice.choices(range(1, last), k=kills - len(faults))):
            tormentor.strike(step)
        wait_until(tormentor.has_ended)
    finally:
        tormentor.launcher.kill()
    assert tormentor.launcher.wait() == 0, (broken.folder / "output").read_text()

    found = broken.outcome()
    differences = [key for key, value in unbroken.outcome().items() if found[key] != value]
    assert not differences, f"seed {seed}: the {differences} differ"
    assert not broken.processes()
    assert not shared_memory() - memory_before, shared_memory() - memory_before
    restarts, inside = len(broken.events("restart")), len(broken.events("fault"))
    print(
        f"{restarts} restarts ({inside} kills inside saves), {tormentor.launchers_killed} resumes"
    )
    print("the same losses, weights and files; no process or shared memory is left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("layout", nargs="*", default=["-n", "2"], help="train's flags, after --")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), flags.kills, flags.seed, flags.layout)


if __name__ == "__main__":
    main()
