"""Checks Stretto on this machine's GPUs, and times it beside PyTorch's FSDP2.

It needs Python 3.12 with torch==2.11.0, and no network. Ranks share GPUs if there are too few.
With no GPU it makes the same checks on the CPU, and times tiny models.
"""

import argparse
import importlib.metadata
import signal
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path

from contest import Failed, Missing

TORCH = "2.11.0"


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="TEXT", help="make the checks whose line holds this text")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="cuda demands a GPU")
    add("--time-limit", type=float, default=570, metavar="SECONDS", help="then the rest fail (570)")
    flags = parser.parse_args()
    try:
        found = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found.partition("+")[0] != TORCH:
        parser.error(f"it needs torch=={TORCH}, and {sys.executable} has {found}")
    return flags


def check_all(flags: argparse.Namespace, scratch: Path) -> int:
    start = time.monotonic()
    # Only now, so that the wrong Python gets a plain message.
    import torch
    from gpu.machine import Machine
    from gpu.models import write_text
    from gpu.parity import first_checks, mode_checks, recovery_checks
    from gpu.speed import COMPILED, EAGER, PACKAGE, TRAIN, races

    gpus = torch.cuda.device_count() if flags.device != "cpu" and torch.cuda.is_available() else 0
    machine = Machine(gpus, scratch, start + flags.time_limit)
    text = write_text(scratch / "text.txt")
    llama, gpt2 = races(machine, text)
    # The most telling come first, for those who have a GPU for a few minutes only.
    parts = [
        first_checks(machine, text),
        llama.checks(TRAIN, EAGER),
        recovery_checks(machine, text),
        llama.checks(PACKAGE, COMPILED),
        gpt2.checks(TRAIN, EAGER, PACKAGE, COMPILED),
        mode_checks(machine, text),
    ]
    checks = {line: check for part in parts for line, check in part.items() if flags.only in line}
    if not checks or (flags.device == "cuda" and not gpus):
        fault = "PyTorch finds no GPU" if checks else f"no check's line holds {flags.only!r}"
        print(f"check: {fault}", file=sys.stderr)
        return 2

    where = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "the CPU, with NO GPU"
    print(f"On {where}; PyTorch {torch.__version__}", flush=True)
    verdicts = []
    for line, check in checks.items():
        try:
            verdict, finding = "ok", check()
        except Missing as lack:
            verdict, finding = "skipped", str(lack)
        except Failed as failure:
            verdict, finding = "FAILED", str(failure)
        verdicts.append(verdict)
        print(f"{verdict:<8}{line}\n{textwrap.indent(finding, ' ' * 10)}", flush=True)
    counts = ", ".join(f"{verdicts.count(each)} {each}" for each in ("ok", "skipped", "FAILED"))
    print(f"{counts.lower()}, on {where}, in {time.monotonic() - start:.0f} s")
    return 1 if "FAILED" in verdicts else 0


def main() -> int:
    flags = parse_flags()
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    # Leave by way of the handlers that end the jobs and remove their files.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return check_all(flags, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
