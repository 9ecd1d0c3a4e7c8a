"""Installs the trainers that tests and benchmarks run, and prints their folder for PYTHONPATH.

They are apart from the project's environment, in which Stretto must work without them. With an
argument, `ray` or `monarch`, it installs that peer of the actors instead.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PACKAGES = [
    "accelerate==1.16.0",
    "datasets==5.2.0",
    "deepspeed==0.20.4",
    "fairscale==0.4.13",
    "lightning==2.6.6",
    "peft==0.22.0",
    "torchdata==0.11.0",
    "transformers==5.27.1",
    "trl==1.21.0",
]
PEERS = {"ray": ["ray==2.61.0"], "monarch": ["torchmonarch==0.7.0"]}


def provide(packages: list[str] = PACKAGES) -> Path:
    digest = hashlib.sha256(repr([sys.prefix, packages]).encode()).hexdigest()[:12]
    folder = Path(os.environ["STRETTO_CACHE"], f"libraries-{digest}")
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            # pip then sees the environment's PyTorch, and fetches no second one.
            venv.create(folder, system_site_packages=True, clear=True, symlinks=True)
            pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--no-compile"]
            subprocess.run([*pip, "--no-build-isolation", *packages], check=True, stdout=sys.stderr)
            (folder / ".complete").touch()
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


if __name__ == "__main__":
    print(provide(*(PEERS[name] for name in sys.argv[1:2])))
