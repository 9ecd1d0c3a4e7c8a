"""The time from SIGKILL to one of 2 ranks until the next new step is done, beside torchrun.

Stretto runs with its defaults. torchrun's script loses no step, since it saves every one, and its
agent looks for dead ranks every 10 ms.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PATIENCE_SECONDS = 60


def stretto(folder: Path) -> list[str]:
    flags = "train -n 2 --threads 1 --model gpt2-tiny --steps 1000000 --seq-len 16 --global-batch 6"
    places = ["--data", str(ROOT / "LICENSE"), "--out", str(folder)]
    return [str(ROOT / "build/bin/stretto"), *flags.split(), *places]


def torchrun(folder: Path) -> list[str]:
    flags = "--nproc-per-node 2 --max-restarts 1 --monitor-interval 0.01 --local-addr 127.0.0.1"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    script = ROOT / "bench/recovery_peer.py"
    return ["torchrun", *flags.split(), *meeting.split(), str(script), str(folder)]


def last_step(folder: Path) -> int:
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return int(json.loads(lines[-1])["step"]) if lines else 0


def wait_past(folder: Path, step: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while last_step(folder) <= step:
        if time.monotonic() > deadline:
            raise TimeoutError(f"no step after {step}")
        time.sleep(0.005)


def descendants(process: int) -> list[int]:
    children = " ".join(p.read_text() for p in Path(f"/proc/{process}/task").glob("*/children"))
    return [each for child in map(int, children.split()) for each in (child, *descendants(child))]


def seconds_to_recover(command: list[str], folder: Path) -> float:
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Without it, most restarts fail.
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | variables, stdout=quiet, stderr=quiet) as job:
        try:
            wait_past(folder, 100)
            os.kill(descendants(job.pid)[-1], signal.SIGKILL)
            killed = time.monotonic()
            time.sleep(0.1)  # A step that was all but done is no recovery.
            wait_past(folder, last_step(folder))
            return time.monotonic() - killed
        finally:
            for process in [job.pid, *descendants(job.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    times: dict[str, list[float]] = {"stretto": [], "torchrun": []}
    for _ in range(parser.parse_args().rounds):
        for contestant in (stretto, torchrun):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
                seconds = seconds_to_recover(contestant(Path(name)), Path(name))
            times[contestant.__name__].append(seconds)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, each in times.items():
        print(f"{name:<9} {medians[name]:.2f} s  ({min(each):.2f} to {max(each):.2f})")
    print(f"ratio     {medians['stretto'] / medians['torchrun']:.2f}")


if __name__ == "__main__":
    main()
