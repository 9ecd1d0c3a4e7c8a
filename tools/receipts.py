"""Spares a slow check whose inputs have not changed since it last passed.

`check NAME` succeeds if there is a receipt for the inputs as they are. If it fails, run the check,
and then `write NAME`. Run both in the environment that the check uses.
"""

import argparse
import hashlib
import os
import platform
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Every file that git does not ignore is an input, unless the last pattern that it matches has no
# "!". So a new folder counts until it is named here. "*" matches slashes too.
MANUAL = ["*.md", "!README.md", "docs/*"]
NOT_INPUTS = {
    # pip's build compiles some of the tests' C++.
    "packaging": [*MANUAL, "tests/*.py", "!tests/conftest.py", "!tests/install/*"],
    "gpu-bundle": [*MANUAL, "examples/*", "tests/*"],
    "trainers": ["*.md", "bench/*", "tests/*", "!tests/conftest.py", "!tests/trainers/*"],
}
BUILD_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDA_HOME", "CUDA_PATH", "NCCL_ROOT")


def is_input(name: str, file: str) -> bool:
    matches = [each for each in NOT_INPUTS[name] if fnmatchcase(file, each.removeprefix("!"))]
    return not matches or matches[-1].startswith("!")


def surroundings() -> list[str]:
    """The exact packages, which the environment's file leaves open, and the system."""
    prefix = Path(os.environ["CONDA_PREFIX"])
    records = [*prefix.glob("conda-meta/*.json"), *prefix.glob("lib/*/site-packages/*.dist-info")]
    variables = [os.environ.get(name, "") for name in BUILD_VARIABLES]
    return [platform.platform(), *variables, *sorted(path.name for path in records)]


def digest_of_inputs(name: str, root: Path) -> str | None:
    """None outside a git checkout, where nothing tells sources from other files."""
    words = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        listed = subprocess.check_output(words, cwd=root, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    facts: list[object] = []
    for file in sorted({*os.fsdecode(listed).split("\0")}):
        if is_input(name, file) and (path := root / file).is_file():
            content = hashlib.sha256(path.read_bytes()).hexdigest()
            facts.append((file, path.stat().st_mode & 0o100, content))
    return hashlib.sha256(repr([surroundings(), facts]).encode()).hexdigest() if facts else None


def receipt(name: str, digest: str) -> Path:
    return Path(os.environ["STRETTO_CACHE"], "receipts", f"{name}-{digest}")


def checked_inputs(name: str) -> Path:
    """Holds the digest from before the check ran."""
    return Path(os.environ["STRETTO_BUILD_DIR"], f"{name}.inputs")


def check(name: str, root: Path) -> bool:
    digest = digest_of_inputs(name, root)
    if digest and receipt(name, digest).exists() and not os.environ.get("STRETTO_RUN_ALL"):
        print(f"{name}: NOT RUN, since it has passed on these inputs. STRETTO_RUN_ALL=1 runs it.")
        return True
    if digest:
        # A forced run that fails must not leave the earlier pass standing.
        receipt(name, digest).unlink(missing_ok=True)
    checked_inputs(name).parent.mkdir(parents=True, exist_ok=True)
    checked_inputs(name).write_text(digest or "")
    return False


def write(name: str, root: Path) -> None:
    digest = digest_of_inputs(name, root)
    if not digest:
        print(f"{name}: passed, with no receipt, since this is no git checkout")
    elif digest != checked_inputs(name).read_text():
        print(f"{name}: passed, with no receipt, since its inputs changed while it ran")
    else:
        receipt(name, digest).parent.mkdir(parents=True, exist_ok=True)
        receipt(name, digest).touch()
        print(f"{name}: passed, and will not run again until its inputs change")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "write"])
    parser.add_argument("name", choices=NOT_INPUTS)
    flags = parser.parse_args()
    if flags.action == "check":
        return 0 if check(flags.name, ROOT) else 1
    write(flags.name, ROOT)
    return 0


if __name__ == "__main__":
    sys.exit(main())
