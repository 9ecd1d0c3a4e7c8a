import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import libraries
from conftest import built


@cache
def variables():
    """Those of a process that has the trainers."""
    path = os.pathsep.join([str(libraries.provide()), os.environ["PYTHONPATH"]])
    own = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return os.environ | own | {"DS_ACCELERATOR": "cpu", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run(ranks, *words, flags=(), cwd=Path(__file__).parent, **more):
    """Runs Python on so many ranks, or with None by hand, and returns what it printed."""
    launch = [built("bin/stretto"), "run", f"-n{ranks}", "--threads=1", "--heartbeat-timeout=120"]
    words = [*([*launch, *flags, "--"] if ranks else []), sys.executable, *map(str, words)]
    result = subprocess.run(
        words, capture_output=True, text=True, timeout=900, cwd=cwd, env=variables() | more
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-9000:]
    return result.stdout + result.stderr
