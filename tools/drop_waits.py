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
        r"(?:device_\.|runtime_\.device\(\)\.|^  )wait\("
        r"(?:\w+\.stream|stream|current_stream\(\)), ",
        "(void)(",
    ),
    (r"\w+\.block\(", "(void)("),
    (r"\w+\.record_stream\(", "(void)("),
    (r"(?<=[.>])wait_on_stream\(", "wait("),
    (r"(?:context_\.rank_context\.|(?<=ready = ))record_event\(\)", "nullptr"),
    (r"(?<=\.ready = )(?!record)[^;]+", "nullptr"),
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


def first_failure(suites: list[str]) -> str | None:
    """The test that fails, and what the double said if it said anything."""
    for suite, chosen in ((suite, SUITES[suite]) for suite in suites):
        subprocess.run(["ninja", "--quiet", "-C", BUILD, suite], check=True)
        command = [f"{BUILD}/tests/{suite}", f"--gtest_filter={chosen}", "--gtest_fail_fast"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            test = re.findall(r"\[ RUN +\] (\S+)", result.stdout.split("[  FAILED  ]")[0])[-1]
            said = re.search(r"GPU double: .*", result.stdout + result.stderr)
            return f"{test} fails" + (f": {said.group()}" if said else "")
    return None


def main() -> int:
    os.environ["UCX_MEM_BISTRO_GRACE_DURATION"] = "1ms"
    if failure := first_failure(list(SUITES)):
        sys.exit(f"with nothing taken out, {failure}")
    everything = (path for name in FOLDERS for path in (ROOT / "stretto" / name).rglob("*.cpp"))
    survivors = 0
    for path in [Path(name).resolve() for name in sys.argv[1:]] or sorted(everything):
        original = path.read_text()
        suites = list(SUITES) if "transports" in path.parts else ["gpu_tests"]
        for line, mutant in list(mutants(path)):
            try:
                path.write_text(mutant)
                failure = first_failure(suites)
            finally:
                path.write_text(original)
            survivors += failure is None
            print(f"{path.relative_to(ROOT)}:{line}: {failure or 'NO TEST FAILS'}", flush=True)
    print(f"{survivors} can be taken out unnoticed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
