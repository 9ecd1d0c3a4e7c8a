"""Runs every formatter and linter. `./dev lint` and `./dev format` call it.

clang-tidy spends most of a file's time on the precompiled header, so it takes a folder's files at
once. One that passed is not checked again until it, a project header that it includes, its flags or
the checks change.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from duplicate_names import duplicate_names
from excerpts import stray_blocks
from layers import layer_faults

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ["STRETTO_BUILD_DIR"])
PROJECT_INCLUDE = re.compile(
    r'^#include [<"]((?:stretto|apps|python|tests|examples)/[^">]+|[^">]+(?="))', re.M
)


def cpp_files() -> list[Path]:
    folders = (ROOT / name for name in ("stretto", "apps", "python", "tests", "examples", "bench"))
    return sorted(path for folder in folders for path in folder.rglob("*.[ch]pp"))


def run(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def direct_includes(path: Path) -> list[Path]:
    names = PROJECT_INCLUDE.findall(path.read_text())
    candidates = (folder / name for name in names for folder in (ROOT, path.parent))
    return [candidate for candidate in candidates if candidate.is_file()]


def with_includes(source: Path) -> list[Path]:
    found = [source]
    for path in found:
        found.extend(header for header in direct_includes(path) if header not in found)
    return found


def report(faults: list[str]) -> bool:
    for fault in faults:
        print(fault)
    return not faults


def receipt(source: Path, command: str) -> Path:
    """The file that says that this source has passed."""
    digest = hashlib.sha256(command.replace(str(ROOT), "").encode())
    for path in [ROOT / ".clang-tidy", ROOT / "environment.yml", *with_includes(source)]:
        digest.update(path.read_bytes())
    return Path(os.environ["STRETTO_CACHE"]) / "tidy" / digest.hexdigest()


def tidy(receipts: dict[Path, Path]) -> str:
    """Checks sources of equal flags as one file, and returns what it found."""
    first, *others = receipts
    words = ["clang-tidy", "--quiet", f"-p={BUILD}", str(first)]
    words += [f"--extra-arg=--include={other}" for other in others]
    if others:
        words.append("--checks=-bugprone-suspicious-include")
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode != 0 and others:
        # Their names may clash, which is no fault.
        return "".join(tidy({source: file}) for source, file in receipts.items())
    if result.returncode != 0:
        return result.stdout or result.stderr
    for file in receipts.values():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    return ""


def tidy_all(files: list[Path]) -> bool:
    database = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in database}
    sources = [path for path in files if path in commands]
    groups: dict[tuple[str, Path], dict[Path, Path]] = defaultdict(dict)
    for source in sources:
        if not (file := receipt(source, commands[source])).exists():
            flags, _, output = commands[source].partition(" -o ")
            groups[flags + output.partition(".dir/")[0], source.parent][source] = file
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        largest_first = sorted(groups.values(), key=len, reverse=True)
        findings = "".join(pool.map(tidy, largest_first))
    print(findings or f"clang-tidy: {len(sources)} files are clean")
    return not findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="store_true", help="rewrite files instead of checking")
    parser.add_argument("paths", nargs="*", type=Path, help="limit the C++ checks to these")
    flags = parser.parse_args()
    limits = [path.resolve() for path in flags.paths] or [ROOT]
    files = [path for path in cpp_files() if any(path.is_relative_to(top) for top in limits)]
    if flags.format:
        results = [run("clang-format", "-i", *files), run("ruff", "format", "--quiet")]
    else:
        results = [
            not files or run("clang-format", "--dry-run", "--Werror", *files),
            report(layer_faults(ROOT, cpp_files())),
            report(duplicate_names(ROOT, cpp_files())),
            report(stray_blocks(ROOT)),
            run("ruff", "format", "--check", "--quiet"),
            run("ruff", "check", "--quiet"),
            run("mypy"),
            run("shellcheck", "dev", ".ci/run", ".ci/try-gpu-bundle"),
            tidy_all(files),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
