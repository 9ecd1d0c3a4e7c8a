"""Installs Stretto as Python users do, and trains with it. Each pair takes some minutes and 6 GB.

For each Python and PyTorch, it makes a plain virtual environment outside the checkout, in which no
conda tool is on the PATH. It installs the checkout's HEAD there from a git URL, and then from a
built wheel.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON_WAYS = ["ddp", "fsdp2", "hsdp", "tensor_parallel", "pipelining", "checkpoints"]
# What the project's own environment has set.
HIDDEN = ("CMAKE_", "CCACHE_", "CONDA_", "MAMBA_", "PYTHON", "STRETTO_")


def try_one(python: str, torch: str, folder: Path, cache: Path, out: Path) -> None:
    programs = folder / "venv/bin"
    variables = {name: value for name, value in os.environ.items() if not name.startswith(HIDDEN)}
    variables |= {"PATH": f"{programs}:{os.defpath}", "STRETTO_CACHE": str(cache)}

    def run(*words: str | Path) -> None:
        print("+", *words, flush=True)
        subprocess.run(words, cwd=folder, env=variables, check=True, timeout=3600)

    def train() -> None:
        run("stretto", "demo", "--steps=40")
        run("stretto", "run", "-n2", "--", "python", ROOT / "examples/python/first_trainer.py")
        run("pip", "install", "--quiet", "numpy")  # PyTorch's pipelining needs it.
        script = ROOT / "tests/backend/plain_script.py"
        run("stretto", "run", "-n4", "--", "python", script, *PYTHON_WAYS)
        for made in ("runs", "saved"):
            shutil.rmtree(folder / made, ignore_errors=True)

    run(python, "-m", "venv", "venv")
    run("pip", "install", "--quiet", f"torch=={torch}")
    run("pip", "install", "--quiet", f"git+file://{ROOT}")
    train()
    run("pip", "uninstall", "--quiet", "--yes", "stretto")
    run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir=wheel", f"git+file://{ROOT}")
    (wheel,) = (folder / "wheel").iterdir()
    run("pip", "install", "--quiet", wheel)
    train()
    out.mkdir(parents=True, exist_ok=True)
    shutil.copy(wheel, out)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev try-pip", description=__doc__)
    add = parser.add_argument
    add("--python", action="append", metavar="PROGRAM", help="repeatable (this one, 3.13)")
    add("--torch", action="append", metavar="VERSION", help="repeatable (2.15.0 and 2.16.0)")
    add("--cache", type=Path, metavar="DIR", help="for the toolchain (a new, empty one)")
    flags = parser.parse_args()
    pythons = [shutil.which(each) or each for each in flags.python or [sys.executable]]
    with tempfile.TemporaryDirectory() as empty:
        for torch in flags.torch or ["2.15.0", "2.16.0"]:
            for python in pythons:
                with tempfile.TemporaryDirectory() as folder:
                    cache = (flags.cache or Path(empty)).resolve()
                    try_one(python, torch, Path(folder), cache, ROOT / f"dist/torch-{torch}")
                print(f"PyTorch {torch} on {python}: passed", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
