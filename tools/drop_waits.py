"""Takes each ordering between streams out of the source in turn, and sees whether a test fails.

Run it as `./dev exec python tools/drop_waits.py [FILE...]` in a checkout without other changes: it
edits the source, and puts it back. Each site takes a small build and a run of the GPU tests.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
FOLDERS = ["transports/cuda", "tensors", "strategies"]
# Each way in which one stream comes to follow another, and the same code without that.
LOSSES = [
    (
        r"(?:device_\.|node_\.device\(\)\.|^  )wait\((?:\w+\.stream|stream|current_stream\(\)), ",
        "(void)(",
    ),
    (r"\w+\.block\(", "(void)("),
    (r"\w+\.record_stream\(", "(void)("),
    (r"(?<=site[.])receive\(|(?<=site->)receive\(", "wait("),
    (r"(?:context_\.site\.|(?<=ready = ))now\(\)", "nullptr"),
    (r"(?<=\.ready = )(?!now|record)[^;]+", "nullptr"),
    (r"(?<=\.after = )[\w.]+", "{}"),
]
SUITES = {"transports_tests": "*Nccl*", "gpu_tests": "*"}


def mutants(path: Path) -> Iterator[tuple[int, str]]:
    text = path.read_text()
    for pattern, replacement in LOSSES:
        for match in re.finditer(pattern, text, re.M):
            line = text.count("\n", 0, match.start()) + 1
            unwarned = '#pragma GCC diagnostic ignored "-Wunused"\n'
            unwarned += '#pragma GCC diagnostic ignored "-Wunused-parameter"\n'
            yield line, unwarned + text[: match.start()] + replacement + text[match.end() :]


def passes(suite: str) -> bool:
    subprocess.run(["ninja", "--quiet", "-C", BUILD, suite], check=True)
    command = [f"{BUILD}/tests/{suite}", f"--gtest_filter={SUITES[suite]}", "--gtest_fail_fast"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def main() -> int:
    os.environ["UCX_MEM_BISTRO_GRACE_DURATION"] = "1ms"
    everything = (path for name in FOLDERS for path in (ROOT / "stretto" / name).rglob("*.cpp"))
    survivors = 0
    for path in [Path(name).resolve() for name in sys.argv[1:]] or sorted(everything):
        original = path.read_text()
        suites = list(SUITES) if "transports" in path.parts else ["gpu_tests"]
        for line, mutant in list(mutants(path)):
            try:
                path.write_text(mutant)
                survives = all(passes(suite) for suite in suites)
            finally:
                path.write_text(original)
            survivors += survives
            verdict = "NO TEST FAILS" if survives else "a test fails"
            print(f"{path.relative_to(ROOT)}:{line}: {verdict}", flush=True)
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
