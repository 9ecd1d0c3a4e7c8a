"""Plants one bug at a time in the strategies' protocols, and sees whether the seeded test finds it.

Run it as `./dev exec python tools/plant_bugs.py`: it edits the source, and puts it back. Most of
these bugs show only in some orders of events. Each takes a small build.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# What goes wrong, the file in stretto/strategies, its text, and what replaces that.
BUGS = [
    (
        "a rank leaves a join before it has followed all entries",
        "ordering/uneven_join.cpp",
        "if (position() >= outcome().position) co_return",
        "if (position() >= 0) co_return",
    ),
    (
        "a peer serves a read before it has made its own update",
        "sharding/shard_server.cpp",
        "while (changes < read.changes || !pieces_",
        "while (!pieces_",
    ),
    (
        "a gradient buffer is lent again while it is being reduced",
        "sharding/sharding_actor.cpp",
        "(request.host_copy ? sum : released)",
        "make_ready_future(Buffer{})",
    ),
    (
        "a unit is used before its gather has ended",
        "sharding/gather_cache.cpp",
        "slot.filled = last_gather_.then(",
        "slot.filled = make_ready_future(Buffer{}).then(",
    ),
    (
        "a stage receives a header before the contents of the last message",
        "pipeline/stage_actor.cpp",
        "co_await turn;",
        "(void)turn;",
    ),
]


def failing_seed() -> str | None:
    subprocess.run(["ninja", "--quiet", "-C", ROOT / "build", "testing_tests"], check=True)
    command = [f"{ROOT}/build/tests/testing_tests", "--gtest_filter=Protocols.*"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    seeds = re.findall(r"STRETTO_SEED=(\d+)", result.stdout)
    return None if result.returncode == 0 else f"seed {seeds[0]}" if seeds else "a crash"


def main() -> int:
    survivors = 0
    for what, name, right, wrong in BUGS:
        path = ROOT / "stretto/strategies" / name
        original = path.read_text()
        if original.count(right) != 1:
            sys.exit(f"{name} does not have {right!r} once")
        try:
            path.write_text(original.replace(right, wrong))
            seed = failing_seed()
        finally:
            path.write_text(original)
        survivors += seed is None
        print(f"{what}: {f'found by {seed}' if seed else 'NOT FOUND'}", flush=True)
    if seed := failing_seed():
        sys.exit(f"with no bug planted, {seed} fails")
    return survivors


if __name__ == "__main__":
    sys.exit(main())
